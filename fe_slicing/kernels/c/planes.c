/* The inner loops, which copy or blend the rows of one plane.

   A window's rows are short and lie far apart in the whole array. The processor's own prefetcher cannot follow
   that, and each row would wait on memory. Asking for rows ahead of time is what makes these loops fast. */

#include <string.h>

#include "loops.h"

#define INLINE static inline __attribute__((always_inline))

enum { BYTES_AHEAD = 8192, MOST_BYTES_OF_A_ROW = 2048 };

typedef struct {
    const char *here, *next;
    ptrdiff_t stride, lines, rows, bytes;
} Lookahead;

INLINE Lookahead lookahead(const Loop *loop, const Cursor *here, const Cursor *next, int operand) {
    const Axis *row = &loop->axes[loop->rank - 1], *line = row - 1;
    ptrdiff_t bytes = row->length * loop->itemsize;
    if (bytes > MOST_BYTES_OF_A_ROW) bytes = MOST_BYTES_OF_A_ROW;
    ptrdiff_t rows = BYTES_AHEAD / bytes < line->length ? BYTES_AHEAD / bytes : line->length;
    bool helps = row->stride[operand] == loop->itemsize && line->stride[operand] != row->length * loop->itemsize;
    return (Lookahead){here->at[operand], next->at[operand], line->stride[operand], line->length, rows, helps * bytes};
}

INLINE void prefetch(const Lookahead *ahead, ptrdiff_t row) {
    if (!ahead->bytes) return;
    row += ahead->rows;
    const char *start = row < ahead->lines ? ahead->here + row * ahead->stride
                                           : ahead->next + (row - ahead->lines) * ahead->stride;
    for (ptrdiff_t last = ahead->bytes - 1; last > 0; last -= CACHE_LINE) __builtin_prefetch(start + last, 0, 2);
    __builtin_prefetch(start, 0, 2);
}

/* Runs its last argument for each row, with `at` holding where the row starts. */
#define FOR_EACH_ROW(...)                                                                                              \
    do {                                                                                                               \
        const Axis line = loop->axes[loop->rank - 2];                                                                  \
        const Lookahead targets = lookahead(loop, here, next, TARGET), sources = lookahead(loop, here, next, SOURCE);  \
        char *at[OPERANDS];                                                                                            \
        for (int k = 0; k < OPERANDS; k++) at[k] = here->at[k] + first * line.stride[k];                               \
        for (ptrdiff_t number = first; number < stop; number++) {                                                      \
            prefetch(&targets, number);                                                                                \
            prefetch(&sources, number);                                                                                \
            __VA_ARGS__;                                                                                               \
            for (int k = 0; k < OPERANDS; k++) at[k] += line.stride[k];                                                \
        }                                                                                                              \
    } while (0)

#define PLANE_ARGUMENTS const Loop *loop, const Cursor *here, const Cursor *next, ptrdiff_t first, ptrdiff_t stop

INLINE void copy_cells(char *target, const char *source, Axis row, ptrdiff_t size) {
#pragma GCC unroll 4
    for (ptrdiff_t i = 0; i < row.length; i++)
        memcpy(target + i * row.stride[TARGET], source + i * row.stride[SOURCE], size);
}

INLINE void copy(PLANE_ARGUMENTS) {
    const Axis row = loop->axes[loop->rank - 1];
    const ptrdiff_t size = loop->itemsize;
    if (row.stride[TARGET] == size && row.stride[SOURCE] == size)
        FOR_EACH_ROW(memcpy(at[TARGET], at[SOURCE], row.length * size));
    else if (size == 4)
        FOR_EACH_ROW(copy_cells(at[TARGET], at[SOURCE], row, 4));
    else
        FOR_EACH_ROW(copy_cells(at[TARGET], at[SOURCE], row, size));
}

/* target += source * (first factor * second factor). In the usual row the first factor is constant, and the
   second is contiguous or constant too. Without unrolling, the loop was measured at half the speed. */
#define DEFINE_MULTIPLY_ADD(T)                                                                                         \
    typedef T T##_block __attribute__((vector_size(32), aligned(sizeof(T)), may_alias));                               \
                                                                                                                       \
    INLINE void add_usual_##T(char *const at[], ptrdiff_t length, bool varies) {                                       \
        enum { LANES = sizeof(T##_block) / sizeof(T) };                                                                \
        T *target = (T *)at[TARGET];                                                                                   \
        const T *source = (T *)at[SOURCE], *second = (T *)at[SECOND_FACTOR], first = *(T *)at[FIRST_FACTOR];           \
        const T both = first * *second;                                                                                \
        ptrdiff_t i = 0;                                                                                               \
        _Pragma("GCC unroll 4") for (; i + LANES <= length; i += LANES) {                                              \
            const T##_block x = *(const T##_block *)(source + i);                                                      \
            *(T##_block *)(target + i) += varies ? x * (first * *(const T##_block *)(second + i)) : x * both;          \
        }                                                                                                              \
        for (; i < length; i++) target[i] += source[i] * (varies ? first * second[i] : both);                          \
    }                                                                                                                  \
                                                                                                                       \
    INLINE void add_strided_##T(char *const at[], Axis row) {                                                          \
        for (ptrdiff_t i = 0; i < row.length; i++)                                                                     \
            CELL(T, TARGET) += CELL(T, SOURCE) * (CELL(T, FIRST_FACTOR) * CELL(T, SECOND_FACTOR));                     \
    }                                                                                                                  \
                                                                                                                       \
    INLINE void multiply_add_##T(PLANE_ARGUMENTS) {                                                                    \
        const Axis row = loop->axes[loop->rank - 1];                                                                   \
        const ptrdiff_t size = sizeof(T);                                                                              \
        const bool is_usual = row.stride[TARGET] == size && row.stride[SOURCE] == size && !row.stride[FIRST_FACTOR];   \
        if (is_usual && row.stride[SECOND_FACTOR] == size)                                                             \
            FOR_EACH_ROW(add_usual_##T(at, row.length, true));                                                         \
        else if (is_usual && !row.stride[SECOND_FACTOR])                                                               \
            FOR_EACH_ROW(add_usual_##T(at, row.length, false));                                                        \
        else                                                                                                           \
            FOR_EACH_ROW(add_strided_##T(at, row));                                                                    \
    }
#define CELL(T, operand) (*(T *)(at[operand] + i * row.stride[operand]))

DEFINE_MULTIPLY_ADD(float)
DEFINE_MULTIPLY_ADD(double)

/* On x86 each loop is compiled with and without AVX2, and one is chosen at run time. */
#ifdef __x86_64__
#define WIDE __attribute__((target("avx2")))
#define CHOSEN(name) (__builtin_cpu_supports("avx2") ? name##_wide : name##_plain)
#else
#define WIDE __attribute__((unused))
#define CHOSEN(name) name##_plain
#endif

#define COMPILE(name)                                                                                                  \
    static void name##_plain(PLANE_ARGUMENTS) { name(loop, here, next, first, stop); }                                 \
    WIDE static void name##_wide(PLANE_ARGUMENTS) { name(loop, here, next, first, stop); }

COMPILE(copy)
COMPILE(multiply_add_float)
COMPILE(multiply_add_double)

Plane *copy_plane(void) { return CHOSEN(copy); }

Plane *multiply_add_plane(ptrdiff_t itemsize) {
    return itemsize == sizeof(float) ? CHOSEN(multiply_add_float) : CHOSEN(multiply_add_double);
}
