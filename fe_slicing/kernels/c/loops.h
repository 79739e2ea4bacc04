/* Loops over strided arrays of one shape. The two innermost axes are a plane of rows. */

#ifndef FE_SLICING_LOOPS_H
#define FE_SLICING_LOOPS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TARGET, SOURCE, FIRST_FACTOR, SECOND_FACTOR, OPERANDS };
enum { MOST_AXES = 64, CACHE_LINE = 64 };

typedef struct {
    ptrdiff_t length;
    ptrdiff_t stride[OPERANDS]; /* In bytes. */
    bool is_apart;              /* Different positions on this axis never write to the same cell. */
} Axis;

typedef struct {
    char *at[OPERANDS];
} Cursor;

typedef struct Loop Loop;

/* Works on rows `first` to `stop` of the plane at `here`. `next` is the plane that will follow. */
typedef void Plane(const Loop *loop, const Cursor *here, const Cursor *next, ptrdiff_t first, ptrdiff_t stop);

struct Loop {
    Axis axes[MOST_AXES]; /* Outermost first, once `arrange` has run. */
    int rank;
    ptrdiff_t itemsize;
    Plane *plane;
};

/* The OpenMP runtime that a framework has loaded. */
typedef struct {
    void (*parallel)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
    int (*thread_number)(void);
    int (*thread_count)(void);
} OpenMp;

/* Up to `size` threads: those of `openmp`, or new ones if that is NULL. */
typedef struct {
    int size;
    const OpenMp *openmp;
} Team;

/* Where the windows lie. One operand is the whole array; in the others, the windows are stacked on the first axis. */
typedef struct {
    int operand;
    const int64_t *corners;   /* A row for each window, with its start on each axis of the whole array. */
    const ptrdiff_t *strides; /* The whole array's strides, in bytes. */
} Windows;

typedef void Task(const void *context, ptrdiff_t start, ptrdiff_t stop);

Plane *copy_plane(void);
Plane *multiply_add_plane(ptrdiff_t itemsize);

/* Splits `count` items into one contiguous range for each thread. */
void share_out(Task *task, const void *context, ptrdiff_t count, Team team);

/* Orders the axes as suits the cache. No axis may be empty. */
void arrange(Loop *loop);

/* Visits every row of an arranged loop once. */
void run(const Loop *loop, Cursor origin, Team team);

/* Like `run`, for a loop whose first axis counts the windows. Do not call `arrange` on it first. */
void run_windows(const Loop *loop, Cursor origin, const Windows *windows, Team team);

#endif
