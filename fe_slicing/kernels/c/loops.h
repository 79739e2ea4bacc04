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
    bool is_apart;              /* Two threads at different positions on it never write to the same cell. */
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

/* Where the windows lie in the one operand that is a whole array. The others hold them along their first axis. */
typedef struct {
    int operand;
    const int64_t *corners;   /* A row for each window, with its start on each axis of the whole array. */
    const ptrdiff_t *strides; /* Those of the whole array. */
} Windows;

typedef void Task(const void *context, ptrdiff_t start, ptrdiff_t stop);

Plane *copy_plane(void);
Plane *multiply_add_plane(ptrdiff_t itemsize);

/* Gives each thread one stretch of `count` items. */
void share_out(Task *task, const void *context, ptrdiff_t count, Team team);

/* Orders the axes as suits the cache. No axis may be empty. */
void arrange(Loop *loop);

/* Visits every row of an arranged loop once. */
void run(const Loop *loop, Cursor origin, Team team);

/* The same for a loop that is not arranged, and whose first axis is that of the windows. */
void run_windows(const Loop *loop, Cursor origin, const Windows *windows, Team team);

#endif
