/* Copying into a ring, by whichever of two ways is faster at the moment.
 *
 * Between cores that share a cache, ordinary stores win. Between cores that don't (two chiplets
 * or sockets), taking each line back from the reader costs so much that stores which go straight
 * to memory are twice as fast. The scheduler can change which case holds at any time, so the
 * writer times its copies, and now and then tries the other way.
 */
#include <stdint.h>
#include <string.h>

typedef struct {
    /* Clock ticks per KiB, for ordinary and for streaming stores. */
    uint64_t cost[2];
    uint64_t copies;
} CopyTuner;

#if defined(__x86_64__)
#include <x86intrin.h>

enum { TIMED_FROM = 8192, TRIAL_EVERY = 64, LINE = 64, UNCACHEABLE = 8 << 20 };

static void stream_copy(char *to, const char *from, size_t count)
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

static inline void tuned_copy(CopyTuner *tuner, char *to, const char *from, size_t count)
{
    if (count < TIMED_FROM) {
        memcpy(to, from, count);
        return;
    }
    /* Streaming must win clearly, since it also slows the reader. */
    int streams = tuner->cost[1] && 2 * tuner->cost[0] > 3 * tuner->cost[1];
    if (++tuner->copies % TRIAL_EVERY == 0)
        streams = !streams;
    uint64_t start = __rdtsc();
    if (streams)
        stream_copy(to, from, count);
    else
        memcpy(to, from, count);
    uint64_t cost = (uint32_t)(__rdtsc() - start) * (uint64_t)1024 / count + 4;
    uint64_t known = tuner->cost[streams];
    /* A page fault or an interrupt only ever makes a copy slower, so believe rises slowly. */
    if (known && cost > known)
        cost = known + ((cost < 2 * known ? cost : 2 * known) - known) / 4;
    else if (known)
        cost = (cost + known) / 2;
    tuner->cost[streams] = cost;
}

/* A destination that no cache can hold isn't worth reading in just to overwrite it. */
static inline void copy_to(char *to, const char *from, size_t count, size_t room)
{
    if (room >= UNCACHEABLE && count >= TIMED_FROM)
        stream_copy(to, from, count);
    else
        memcpy(to, from, count);
}
#else
#define copy_to(to, from, count, room) ((void)(room), (void)memcpy(to, from, count))
#define tuned_copy(tuner, to, from, count) ((void)(tuner), (void)memcpy(to, from, count))
#endif
