/* Sharing work out among threads. */

#include <pthread.h>

#include "loops.h"

enum { MOST_THREADS = 64 };

typedef struct {
    Task *task;
    const void *context;
    const OpenMp *openmp;
    ptrdiff_t count;
    int part, parts;
} Share;

static void *do_share(void *argument) {
    const Share *share = argument;
    ptrdiff_t count = share->count;
    share->task(share->context, count * share->part / share->parts, count * (share->part + 1) / share->parts);
    return NULL;
}

/* Thread n takes the nth range, as in torch, so each thread finds the model's data in its own cache. */
static void do_share_in_openmp(void *argument) {
    Share share = *(Share *)argument;
    int threads = share.openmp->thread_count();
    share.part = share.openmp->thread_number();
    if (share.parts > threads) share.parts = threads;
    if (share.part < share.parts) do_share(&share);
}

/* The threads last for one call only, so nothing needs cleaning up at a fork or at exit. */
static void do_shares_on_new_threads(Share share) {
    pthread_t threads[MOST_THREADS];
    Share shares[MOST_THREADS];
    bool is_started[MOST_THREADS];
    for (int i = 0; i < share.parts; i++) {
        shares[i] = share;
        shares[i].part = i;
        is_started[i] = i && !pthread_create(&threads[i], NULL, do_share, &shares[i]);
    }
    for (int i = 0; i < share.parts; i++) {
        if (is_started[i])
            pthread_join(threads[i], NULL);
        else
            do_share(&shares[i]);
    }
}

void share_out(Task *task, const void *context, ptrdiff_t count, Team team) {
    Share share = {task, context, team.openmp, count, .parts = team.size < MOST_THREADS ? team.size : MOST_THREADS};
    if (share.parts > count) share.parts = (int)count;
    if (share.parts < 2)
        task(context, 0, count);
    else if (team.openmp)
        /* Ask for all threads (0). If asked for fewer, OpenMP would shut down the rest of its pool. */
        team.openmp->parallel(do_share_in_openmp, &share, 0, 0);
    else
        do_shares_on_new_threads(share);
}
