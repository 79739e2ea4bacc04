/* The order in which rows are visited. */

#include <string.h>

#include "loops.h"

enum { SHORT_ROW_BYTES = 1024, PAGE_BYTES = 4096, MANY_ROWS = 16 };

static ptrdiff_t size_of(ptrdiff_t stride) { return stride < 0 ? -stride : stride; }

static ptrdiff_t target_step(const Axis *axis) { return size_of(axis->stride[TARGET]); }

static ptrdiff_t least_step(const Axis *axis) {
    ptrdiff_t source = size_of(axis->stride[SOURCE]);
    return source && source < target_step(axis) ? source : target_step(axis);
}

static void sort_falling(Axis *axes, int count, ptrdiff_t (*key)(const Axis *)) {
    for (int i = 1; i < count; i++) {
        Axis moved = axes[i];
        int j = i;
        for (; j > 0 && key(&axes[j - 1]) < key(&moved); j--) axes[j] = axes[j - 1];
        axes[j] = moved;
    }
}

static void drop_single_axes(Loop *loop) {
    int kept = 0;
    for (int i = 0; i < loop->rank; i++)
        if (loop->axes[i].length > 1) loop->axes[kept++] = loop->axes[i];
    loop->rank = kept;
}

/* The target may be a view of overlapping windows, so threads can split only some axes. An axis is "apart" if its
   stride is at least the extent of all axes with shorter strides, and every axis with a longer stride is apart too. */
static void mark_apart(Loop *loop) {
    sort_falling(loop->axes, loop->rank, target_step);
    ptrdiff_t reach = loop->itemsize;
    for (int i = loop->rank - 1; i >= 0; i--) {
        loop->axes[i].is_apart = target_step(&loop->axes[i]) >= reach;
        reach += (loop->axes[i].length - 1) * target_step(&loop->axes[i]);
    }
    for (int i = 1; i < loop->rank; i++) loop->axes[i].is_apart &= loop->axes[i - 1].is_apart;
}

static bool continues(const Axis *outer, const Axis *inner) {
    for (int operand = 0; operand < OPERANDS; operand++)
        if (outer->stride[operand] != inner->stride[operand] * inner->length) return false;
    return true;
}

/* Merges contiguous inner axes into longer rows. With channels last, a row would otherwise be only a few cells. */
static void lengthen_rows(Loop *loop) {
    while (loop->rank > 1) {
        Axis *row = &loop->axes[loop->rank - 1], *outer = row - 1;
        if (row->length * loop->itemsize >= SHORT_ROW_BYTES || !continues(outer, row)) return;
        outer->length *= row->length;
        outer->is_apart &= row->is_apart;
        memcpy(outer->stride, row->stride, sizeof row->stride);
        loop->rank--;
    }
}

static void swap(Axis *one, Axis *other) {
    Axis kept = *one;
    *one = *other;
    *other = kept;
}

/* An EPYC with AVX-512 also fetches the gaps between short rows that straddle cache lines within one page. It is faster
   if consecutive rows lie in different pages. On an older EPYC, that order was measured to be 20% slower. */
static bool fetches_gaps(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
#else
    return false;
#endif
}

/* Whether to swap `line` with the axis outside it, to avoid fetching gaps. Both axes must be apart. Otherwise the order
   of additions, and so the rounding, would depend on the processor. */
static bool invites_waste(const Axis *line, const Axis *row, ptrdiff_t itemsize) {
    ptrdiff_t step = target_step(line), bytes = row->length * itemsize;
    if (!fetches_gaps() || !line->is_apart || !line[-1].is_apart || target_step(row) != itemsize) return false;
    return step > bytes + CACHE_LINE && step < PAGE_BYTES && step % CACHE_LINE;
}

void arrange(Loop *loop) {
    drop_single_axes(loop);
    mark_apart(loop);
    sort_falling(loop->axes, loop->rank, least_step);
    lengthen_rows(loop);
    for (; loop->rank < 2; loop->rank++) {
        loop->axes[1] = loop->axes[0];
        loop->axes[0] = (Axis){.length = 1, .is_apart = true};
    }
    /* In a transposition, source and target have different innermost axes. Use the longer axis as the row. */
    Axis *row = &loop->axes[loop->rank - 1], *line = row - 1;
    if (least_step(line) == least_step(row) && line->length > row->length)
        swap(line, row);
    else if (loop->rank > 2 && line[-1].length >= MANY_ROWS && invites_waste(line, row, loop->itemsize))
        swap(line, line - 1);
}

static void move(Cursor *cursor, const Axis *axis, ptrdiff_t steps) {
    for (int operand = 0; operand < OPERANDS; operand++) cursor->at[operand] += steps * axis->stride[operand];
}

static void walk(const Loop *loop, Cursor next, ptrdiff_t start, ptrdiff_t stop) {
    int outer = loop->rank - 2;
    ptrdiff_t lines = loop->axes[outer].length, position[MOST_AXES], first = start % lines, plane = start / lines;
    for (int i = outer - 1; i >= 0; i--) {
        position[i] = plane % loop->axes[i].length;
        plane /= loop->axes[i].length;
        move(&next, &loop->axes[i], position[i]);
    }
    for (ptrdiff_t left = stop - start + first; left > 0; left -= lines, first = 0) {
        Cursor here = next;
        for (int i = outer - 1; i >= 0; i--) {
            bool wraps = ++position[i] == loop->axes[i].length;
            move(&next, &loop->axes[i], wraps ? 1 - position[i] : 1);
            if (!wraps) break;
            position[i] = 0;
        }
        loop->plane(loop, &here, &next, first, left < lines ? left : lines);
    }
}

/* Bundles of `rows` rows each. Different bundles never write to the same cell, so threads can share them out. */
typedef struct {
    const Loop *loop;
    Cursor origin;
    ptrdiff_t rows;
} Bundles;

static void walk_bundles(const void *context, ptrdiff_t start, ptrdiff_t stop) {
    const Bundles *bundles = context;
    walk(bundles->loop, bundles->origin, start * bundles->rows, stop * bundles->rows);
}

void run(const Loop *loop, Cursor origin, Team team) {
    Bundles bundles = {loop, origin, 1};
    ptrdiff_t count = 1;
    int i = 0;
    for (; i < loop->rank - 1 && loop->axes[i].is_apart; i++) count *= loop->axes[i].length;
    for (; i < loop->rank - 1; i++) bundles.rows *= loop->axes[i].length;
    share_out(walk_bundles, &bundles, count, team);
}
