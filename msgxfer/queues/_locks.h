/* Locks and waits between processes, any of which may be killed at any instruction. */
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* A release store also keeps the compiler from moving earlier stores past it, so a process that
 * dies has either made it and all those, or hasn't made it. */
#define PUBLISH(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define OWN_CACHE_LINE __attribute__((aligned(128)))

#if defined(__x86_64__) || defined(__i386__)
#define relax() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define relax() __asm__ __volatile__("yield")
#else
#define relax() ((void)0)
#endif

#if defined(__x86_64__)
#define prefetch_to_write(place) __asm__ __volatile__("prefetchw (%0)" : : "r"(place))
#else
#define prefetch_to_write(place) __builtin_prefetch(place, 1)
#endif

/* A process can die between being woken and acting on it, so no sleep is longer than this. */
#define LONGEST_SLEEP 0.25

static inline double seconds_on(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline double now(void) { return seconds_on(CLOCK_MONOTONIC); }

static inline struct timespec as_timespec(double seconds)
{
    time_t whole = (time_t)seconds;
    return (struct timespec){whole, (long)((seconds - whole) * 1e9)};
}

static inline struct timespec sleep_before(double deadline)
{
    double left = deadline - now();
    return as_timespec(left < 0 ? 0 : left < LONGEST_SLEEP ? left : LONGEST_SLEEP);
}

/* Mutexes that the kernel releases when their holder dies. */

static int mutex_init(pthread_mutex_t *mutex)
{
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    int error = pthread_mutex_init(mutex, &attributes);
    pthread_mutexattr_destroy(&attributes);
    return error;
}

/* These two return 0 or EOWNERDEAD if they got the mutex. */
static inline int mutex_spin(pthread_mutex_t *mutex)
{
    int outcome = pthread_mutex_trylock(mutex);
    for (int tries = 0; outcome == EBUSY && tries < 16; tries++) {
        for (int pauses = 0; pauses < 4 + tries; pauses++)
            relax();
        outcome = pthread_mutex_trylock(mutex);
    }
    return outcome;
}

static int mutex_wait(pthread_mutex_t *mutex)
{
    struct timespec end = as_timespec(seconds_on(CLOCK_REALTIME) + LONGEST_SLEEP);
    return pthread_mutex_timedlock(mutex, &end);
}

/* For a mutex whose holder leaves nothing to repair. */
static inline bool mutex_was_taken(pthread_mutex_t *mutex, int outcome)
{
    if (outcome == EOWNERDEAD)
        pthread_mutex_consistent(mutex);
    return outcome == 0 || outcome == EOWNERDEAD;
}

static bool mutex_is_abandoned(pthread_mutex_t *mutex)
{
    if (!mutex_was_taken(mutex, pthread_mutex_trylock(mutex)))
        return false;
    pthread_mutex_unlock(mutex);
    return true;
}

/* An event count. Unlike a condition variable, it keeps nothing that a dead sleeper can spoil. */

typedef struct {
    uint32_t count;
    /* Set while somebody may be asleep. */
    uint32_t has_sleepers;
} Event;

static inline uint32_t count_of(Event *event) { return LOAD(event->count); }

/* Sleep unless the count has moved on from `seen`. */
static void event_wait(Event *event, uint32_t seen, double deadline)
{
    __atomic_store_n(&event->has_sleepers, 1, __ATOMIC_SEQ_CST);
    struct timespec length = sleep_before(deadline);
    syscall(SYS_futex, &event->count, FUTEX_WAIT, seen, &length, NULL, 0);
}

/* Wakes up to `most` sleepers. Once it finds fewer, later events need no system call. */
static void event_signal(Event *event, int most)
{
    __atomic_add_fetch(&event->count, 1, __ATOMIC_SEQ_CST);
    if (!__atomic_load_n(&event->has_sleepers, __ATOMIC_SEQ_CST))
        return;
    if (syscall(SYS_futex, &event->count, FUTEX_WAKE, most, NULL, NULL, 0) >= most)
        return;
    /* Whoever has announced a sleep by now either finds the count changed, or is woken here. */
    __atomic_store_n(&event->has_sleepers, 0, __ATOMIC_SEQ_CST);
    __atomic_add_fetch(&event->count, 1, __ATOMIC_SEQ_CST);
    syscall(SYS_futex, &event->count, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

/* Polling before a sleep. After polls that found nothing, ever more waits go without. */

typedef struct {
    double seconds;
    uint32_t penalty, to_skip;
    /* Whether another thread ran when this one last offered its core. */
    bool shares_core;
} Spinner;

enum { MOST_SKIPPED = 255, TRIAL_FACTOR = 4, POLLS_PER_YIELD = 64 };
#define LONGEST_IDLE_YIELD 3e-6

/* Returns whether the count moved on from `seen`. `extra` is time that the other side will need. */
static bool event_spin(Event *event, uint32_t seen, Spinner *spinner, double extra, double deadline)
{
    uint32_t to_skip = LOAD(spinner->to_skip), penalty = LOAD(spinner->penalty);
    if (!spinner->seconds)
        return false;
    if (to_skip) {
        PUBLISH(spinner->to_skip, to_skip - 1);
        return false;
    }
    /* After a failure the other side is probably asleep too, and needs longer to answer. */
    double end = now() + extra + spinner->seconds * (penalty ? TRIAL_FACTOR : 1);
    for (;;) {
        for (int polls = LOAD(spinner->shares_core) ? 1 : POLLS_PER_YIELD; polls; polls--) {
            if (count_of(event) != seen) {
                PUBLISH(spinner->penalty, penalty / 2);
                return true;
            }
            relax();
        }
        double before = now();
        if (before > deadline)
            return false;
        if (before > end)
            break;
        sched_yield();
        PUBLISH(spinner->shares_core, now() - before > LONGEST_IDLE_YIELD);
    }
    PUBLISH(spinner->to_skip, penalty);
    PUBLISH(spinner->penalty, penalty < MOST_SKIPPED / 2 ? 2 * penalty + 1 : MOST_SKIPPED);
    return false;
}
