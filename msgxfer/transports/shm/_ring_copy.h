/* Copying into and out of a ring, by whichever way is fastest at the moment.
 *
 * No way wins everywhere. Stores that go straight to memory are twice as fast as memcpy between
 * two chiplets of an AMD EPYC, and half as fast on an Intel Xeon, where prefetching wins. It also
 * matters whether the pages are fresh, and which cores the two sides are on. So each side times its
 * copies, and now and then tries another way.
 */
#include <stdint.h>
#include <string.h>

enum { PLAIN, PREFETCHING, STREAMING, WAYS };

typedef struct {
    /* Clock ticks per KiB for each way, or 0 until it has been tried. */
    uint64_t cost[WAYS];
    uint64_t copies;
} CopyTuner;

#if defined(__x86_64__)
#include <x86intrin.h>

enum {
    TIMED_FROM = 8192,
    /* A trial is several copies long, since the first pays for what the last way left undone. */
    TRIAL_EVERY = 256,
    TRIAL_COPIES = 4,
    LINE = 64,
    AHEAD = 2048,
    UNCACHEABLE = 8 << 20,
};

/* The percentage of another way's cost that streaming must stay under. */
enum { NEVER = 0, IF_MUCH_FASTER = 66, IF_FASTER = 100 };

/* The processor's own prefetcher stops at every page's end. A prefetch can't fault. */
__attribute__((target("prfchw")))
static void prefetching_copy(char *to, const char *from, size_t count)
{
    size_t done = -(uintptr_t)to % LINE;
    memcpy(to, from, done);
    for (; done + LINE <= count; done += LINE) {
        __builtin_prefetch((const void *)((uintptr_t)to + done + AHEAD), 1);
        __builtin_prefetch((const void *)((uintptr_t)from + done + AHEAD), 0);
        for (size_t at = 0; at < LINE; at += 16)
            _mm_store_si128(
                (__m128i *)(to + done + at), _mm_loadu_si128((const __m128i *)(from + done + at)));
    }
    memcpy(to + done, from + done, count - done);
}

static void streaming_copy(char *to, const char *from, size_t count)
{
    size_t done = -(uintptr_t)to % LINE;
    memcpy(to, from, done);
    for (; done + LINE <= count; done += LINE)
        for (size_t at = done; at < done + LINE; at += 16)
            _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
    memcpy(to + done, from + done, count - done);
    /* Streaming stores aren't ordered with the one that publishes them. */
    _mm_sfence();
}

static inline int choose_way(CopyTuner *tuner, int streaming_bar)
{
    const uint64_t *cost = tuner->cost;
    int ways = streaming_bar == NEVER ? STREAMING : WAYS;
    int best = cost[PREFETCHING] < cost[PLAIN] ? PREFETCHING : PLAIN;
    if (100 * cost[STREAMING] < streaming_bar * cost[best])
        best = STREAMING;
    uint64_t copies = tuner->copies++;
    if (copies % TRIAL_EVERY < TRIAL_EVERY - TRIAL_COPIES)
        return best;
    return (best + 1 + copies / TRIAL_EVERY % (ways - 1)) % ways;
}

/* A page fault or an interrupt only ever makes a copy slower, so believe rises slowly. */
static inline uint64_t revised_cost(uint64_t known, uint64_t seen)
{
    if (!known)
        return seen;
    if (seen <= known)
        return (seen + known) / 2;
    return known + ((seen < 2 * known ? seen : 2 * known) - known) / 4;
}

static inline void
tuned_copy(CopyTuner *tuner, char *to, const char *from, size_t count, int streaming_bar)
{
    if (count < TIMED_FROM) {
        memcpy(to, from, count);
        return;
    }
    int way = choose_way(tuner, streaming_bar);
    uint64_t start = __rdtsc();
    if (way == STREAMING)
        streaming_copy(to, from, count);
    else if (way == PREFETCHING)
        prefetching_copy(to, from, count);
    else
        memcpy(to, from, count);
    uint64_t seen = (uint32_t)(__rdtsc() - start) * (uint64_t)1024 / count + 4;
    tuner->cost[way] = revised_cost(tuner->cost[way], seen);
}

/* Streaming into the ring also slows its reader. */
static inline void copy_into_ring(CopyTuner *tuner, char *to, const char *from, size_t count)
{
    tuned_copy(tuner, to, from, count, IF_MUCH_FASTER);
}

/* A destination with so little `room` left that a cache can hold it is best left there. */
static inline void
copy_from_ring(CopyTuner *tuner, char *to, const char *from, size_t count, size_t room)
{
    tuned_copy(tuner, to, from, count, room < UNCACHEABLE ? NEVER : IF_FASTER);
}
#else
#define copy_into_ring(tuner, to, from, count) ((void)(tuner), (void)memcpy(to, from, count))
#define copy_from_ring(tuner, to, from, count, room) \
    ((void)(room), copy_into_ring(tuner, to, from, count))
#endif
