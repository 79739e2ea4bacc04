/* Loops over many windows of one array. The order of additions never depends on the number of threads. */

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

/* Evenly spaced windows are one more axis of the loop, which then crosses the whole array in long rows. */
static void run_in_rows(const Group *group, Team team) {
    ptrdiff_t count = group->loop->axes[0].length;
    for (ptrdiff_t first = 0, stop; first < count; first = stop) {
        ptrdiff_t step = first + 1 < count ? step_to(group, first + 1) : 0;
        for (stop = first + 1; stop < count && step_to(group, stop) == step;) stop++;
        Loop loop = *group->loop;
        loop.axes[0].length = stop - first;
        loop.axes[0].stride[group->windows->operand] = step;
        arrange(&loop);
        run(&loop, cursor_of(group, first), team);
    }
}

/* Packs of `size` consecutive windows. A window that would write where an earlier pack does waits for the end. */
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

static void run_packs(const void *context, ptrdiff_t start, ptrdiff_t stop) {
    Packs *packs = (Packs *)context;
    const Group *group = packs->group;
    ptrdiff_t count = group->loop->axes[0].length;
    for (ptrdiff_t window = start * packs->size; window < stop * packs->size && window < count; window++) {
        ptrdiff_t earlier = group->windows->operand == TARGET ? window - window % packs->size : 0;
        while (earlier && !overlap(group, window, earlier - 1)) earlier--;
        if (earlier)
            packs->waits[window] = true;
        else
            run(&packs->window, cursor_of(group, window), (Team){1, NULL});
    }
}

/* A group this small lives in the caches of the threads that run the model, so each takes its own windows. */
static void run_in_packs(const Group *group, ptrdiff_t cells, Team team) {
    ptrdiff_t count = group->loop->axes[0].length;
    Packs packs = {group, *group->loop, PACK_CELLS / cells, {false}};
    packs.window.axes[0].length = 1;
    arrange(&packs.window);
    share_out(run_packs, &packs, (count + packs.size - 1) / packs.size, team);
    for (ptrdiff_t window = 0; window < count; window++)
        if (packs.waits[window]) run(&packs.window, cursor_of(group, window), (Team){1, NULL});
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
