// The thread that does what a device would while the program makes no call: it finishes requests,
// wakes sleepers and applies faults. It sleeps when there is none of that to do.
#include "objects.h"

#include <semaphore.h>
#include <signal.h>

enum { RETRY_MS = 1 };

// Whether the worker will look again soon without being rung, and whether a post has relied on that.
static _Atomic bool ticking, wanted;
static sem_t started;

// Gives the milliseconds until the next round, or -1.
static int one_round(void) {
    int delay = faults_apply();
    LOCK(&contexts_lock);
    for (struct context *context = contexts; context; context = context->next) {
        LOCK(&context->lock);
        for (struct jfr *jfr = context->jfrs; jfr; jfr = jfr->next) collect_arrivals(jfr);
        bool progressed = advance(context);
        if (context->unfinished && delay) delay = progressed ? 0 : RETRY_MS;
    }
    return delay;
}

static void *work(void *unused) {
    pthread_mutex_lock(&own_card->alive);
    sem_post(&started);
    for (;;) {
        uint32_t seen = own_card->doorbell;
        ticking = true;
        bool was_wanted = atomic_exchange(&wanted, false);
        int delay = one_round();
        if (!delay) continue;
        ticking = was_wanted || delay == RETRY_MS;
        card_await_ring(seen, ticking || wanted ? RETRY_MS : delay);
    }
    return unused;
}

void worker_start(void) {
    // A device takes none of the program's signals.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    sem_init(&started, 0, 0);
    pthread_t thread;
    if ((errno = pthread_create(&thread, NULL, work, NULL))) fail("cannot start the worker: %m");
    pthread_setname_np(thread, "urma-stand-in");
    pthread_detach(thread);
    while (sem_wait(&started)) continue;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void worker_needed(void) {
    wanted = true;
    if (!ticking) card_ring(own_card);
}
