/* Loops over many windows of one array. The order of additions never depends on the number of threads. */

#include <string.h>

#include "loops.h"

enum { SMALL_WINDOW_CELLS = 1 << 12, MOST_SMALL_WINDOWS = 256, PACK_CELLS = 1 << 15 };

typedef struct {
    const Loop *loop;
    Cursor origin;
    const Windows *windows;
} Group;

static const int64_t *corner_of(const Group *group, ptrdiff_t window) {
    return group->windows->corners + window * (group->loop->rank - 1);
}

static Cursor cursor_of(const Group *group, ptrdiff_t window) {
    Cursor cursor = group->origin;
    for (int operand = 0; operand < OPERANDS; operand++)
        cursor.at[operand] += window * group->loop->axes[0].stride[operand];
    for (int axis = 0; axis < group->loop->rank - 1; axis++)
        cursor.at[group->windows->operand] += corner_of(group, window)[axis] * group->windows->strides[axis];
    return cursor;
}

static ptrdiff_t step_to(const Group *group, ptrdiff_t window) {
    int whole = group->windows->operand;
    return cursor_of(group, window).at[whole] - cursor_of(group, window - 1).at[whole];
}

/* Finds the evenly spaced windows from `first` on, and returns the axis along which they lie. */
static Axis evenly_spaced(const Group *group, ptrdiff_t first, ptrdiff_t stop) {
    Axis axis = group->loop->axes[0];
    ptrdiff_t step = first + 1 < stop ? step_to(group, first + 1) : 0;
    axis.stride[group->windows->operand] = step;
    for (axis.length = 1; first + axis.length < stop && step_to(group, first + axis.length) == step;) axis.length++;
    return axis;
}

/* Treats evenly spaced windows as one more axis, so that the loop crosses the whole array in long rows. */
static void run_in_rows(const Group *group, Team team) {
    ptrdiff_t count = group->loop->axes[0].length;
    for (ptrdiff_t first = 0, done; first < count; first += done) {
        Loop loop = *group->loop;
        loop.axes[0] = evenly_spaced(group, first, count);
        done = loop.axes[0].length;
        arrange(&loop);
        run(&loop, cursor_of(group, first), team);
    }
}

/* `loop` is arranged for a single window, with an extra first axis that is set here to step from window to window. */
static void run_one_by_one(const Group *group, Loop *loop, ptrdiff_t first, ptrdiff_t stop) {
    for (; first < stop; first += loop->axes[0].length) {
        loop->axes[0] = evenly_spaced(group, first, stop);
        run(loop, cursor_of(group, first), (Team){1, NULL});
    }
}

/* Packs of `size` consecutive windows. A window that overlaps an earlier pack in the target is run last. */
typedef struct {
    const Group *group;
    Loop window;
    ptrdiff_t size;
    bool waits[MOST_SMALL_WINDOWS];
} Packs;

static bool overlap(const Group *group, ptrdiff_t one, ptrdiff_t other) {
    for (int axis = group->loop->rank - 2; axis >= 0; axis--) {
        int64_t distance = corner_of(group, one)[axis] - corner_of(group, other)[axis];
        if ((distance < 0 ? -distance : distance) >= group->loop->axes[axis + 1].length) return false;
    }
    return true;
}

static void run_packs(const void *context, ptrdiff_t first_pack, ptrdiff_t stop_pack) {
    Packs *packs = (Packs *)context;
    const Group *group = packs->group;
    Loop loop = packs->window;
    ptrdiff_t first = first_pack * packs->size, stop = stop_pack * packs->size;
    if (stop > group->loop->axes[0].length) stop = group->loop->axes[0].length;
    for (ptrdiff_t window = first; window < stop && group->windows->operand == TARGET; window++) {
        ptrdiff_t earlier = window - window % packs->size;
        while (earlier && !overlap(group, window, earlier - 1)) earlier--;
        if (!earlier) continue;
        packs->waits[window] = true;
        run_one_by_one(group, &loop, first, window);
        first = window + 1;
    }
    run_one_by_one(group, &loop, first, stop);
}

/* A small group is still in the caches of the model's threads, so each thread takes whole windows of its own. */
static void run_in_packs(const Group *group, ptrdiff_t cells, Team team) {
    ptrdiff_t count = group->loop->axes[0].length;
    Packs packs = {group, *group->loop, PACK_CELLS / cells, {false}};
    packs.window.axes[0].length = 1;
    arrange(&packs.window);
    memmove(packs.window.axes + 1, packs.window.axes, packs.window.rank++ * sizeof(Axis));
    share_out(run_packs, &packs, (count + packs.size - 1) / packs.size, team);
    for (ptrdiff_t window = 0; window < count; window++)
        if (packs.waits[window]) run_one_by_one(group, &packs.window, window, window + 1);
}

void run_windows(const Loop *loop, Cursor origin, const Windows *windows, Team team) {
    Group group = {loop, origin, windows};
    ptrdiff_t cells = 1;
    for (int axis = 1; axis < loop->rank; axis++) cells *= loop->axes[axis].length;
    if (team.openmp && cells <= SMALL_WINDOW_CELLS && loop->axes[0].length <= MOST_SMALL_WINDOWS)
        run_in_packs(&group, cells, team);
    else
        run_in_rows(&group, team);
}
