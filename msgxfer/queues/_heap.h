/* The memory of a queue: blocks in one sparse file, handed out lowest first.
 *
 * So the pages in use are the warm ones at the start, and all beyond some point can be given back.
 * Processes know a place by its offset. Each maps the file in segments that double in size, so that
 * growing moves nothing.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>

#include "_locks.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define BLOCK (UINT64_C(1) << 16)
/* A huge page, and one word of the bitmap. */
#define REGION (32 * BLOCK)
#define SEGMENTS 18
#define MOST_BYTES (REGION << (SEGMENTS - 1))
/* The start of the file holds the queue's own state, which is mostly untouched bitmap. */
#define RESERVED (9 * BLOCK)
/* So much is never given back: a block for each direction. */
#define KEPT (RESERVED + 2 * BLOCK)
#define REGIONS_AFTER_NO_HUGE_PAGE 64

#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(size, unit) (((size) + (unit) - 1) / (unit) * (unit))

typedef struct {
    uint64_t capacity;
    /* Blocks are handed out below `size`, and pages may exist below `touched`. */
    uint64_t size, touched;
    /* Held while pages are added or removed, which takes too long for the queue's lock. */
    pthread_mutex_t resizing;
    double trimmed_at;
    /* The highest end of a block that was handed out since the last trim. */
    uint64_t peak OWN_CACHE_LINE;
    /* No earlier region has a free block. */
    uint64_t first_with_room;
    uint32_t used[MOST_BYTES / REGION];
} Heap;

/* One process's view of the file. */
typedef struct {
    int file;
    uint64_t mapped;
    char *segments[SEGMENTS];
    int regions_until_huge_page;
} Mapping;

static inline int segment_of(uint64_t offset)
{
    return offset < REGION ? 0 : 64 - __builtin_clzll(offset / REGION);
}

static inline uint64_t start_of(int segment) { return segment ? REGION << (segment - 1) : 0; }

static inline void *address_of(Mapping *mapping, uint64_t offset)
{
    int segment = segment_of(offset);
    return mapping->segments[segment] + (offset - start_of(segment));
}

static bool map_up_to(Mapping *mapping, uint64_t end)
{
    while (mapping->mapped < end) {
        uint64_t start = mapping->mapped, length = start ? start : REGION;
        /* Huge pages need an aligned address. */
        char *room = mmap(NULL, length + REGION, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (room == MAP_FAILED)
            return false;
        uint64_t lead = -(uintptr_t)room % REGION;
        int access = PROT_READ | PROT_WRITE, flags = MAP_SHARED | MAP_FIXED;
        char *place = mmap(room + lead, length, access, flags, mapping->file, start);
        if (place == MAP_FAILED) {
            munmap(room, length + REGION);
            return false;
        }
        if (lead)
            munmap(room, lead);
        munmap(place + length, REGION - lead);
        mapping->segments[segment_of(start)] = place;
        PUBLISH(mapping->mapped, start + length);
    }
    return true;
}

static void unmap(Mapping *mapping)
{
    for (int segment = 0; start_of(segment) < mapping->mapped; segment++)
        munmap(mapping->segments[segment], segment ? start_of(segment) : REGION);
    mapping->mapped = 0;
}

/* Touching a page that can't be had is a SIGBUS. This makes it an error instead. */
static bool allocate_pages(Mapping *mapping, uint64_t start, uint64_t length)
{
    while (fallocate(mapping->file, 0, start, length))
        if (errno != EINTR)
            return errno == EOPNOTSUPP;
    return true;
}

/* The range is mapped, and lies in one region. */
static bool add_pages(Mapping *mapping, uint64_t start, uint64_t length)
{
    char *place = address_of(mapping, start);
    if (length == REGION && --mapping->regions_until_huge_page < 0) {
        /* A huge page fills several times quicker. The kernel collapses only what has a page. */
        mapping->regions_until_huge_page = 0;
        if (allocate_pages(mapping, start, 1) && !madvise(place, REGION, MADV_COLLAPSE))
            return true;
        mapping->regions_until_huge_page = REGIONS_AFTER_NO_HUGE_PAGE;
    }
    if (!allocate_pages(mapping, start, length))
        return false;
    if (start >= KEPT)
        madvise(place, length, MADV_POPULATE_WRITE);
    return true;
}

static void remove_pages(Mapping *mapping, uint64_t start, uint64_t end)
{
    fallocate(mapping->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start, end - start);
}

/* The rest needs the queue's lock. */

static inline uint32_t bits_of(uint64_t offset, uint64_t length)
{
    return ((UINT64_C(1) << length / BLOCK) - 1) << offset % REGION / BLOCK;
}

static inline void heap_mark(Heap *heap, uint64_t offset, uint64_t length)
{
    heap->used[offset / REGION] |= bits_of(offset, length);
}

static void heap_clear(Heap *heap)
{
    memset(heap->used, 0, ROUND_UP(heap->touched, REGION) / REGION * sizeof *heap->used);
    heap_mark(heap, 0, RESERVED);
    heap->first_with_room = 0;
}

/* Takes the lowest run of free blocks, of up to `wanted` bytes. Returns its offset, or 0. */
static uint64_t heap_take(Heap *heap, uint64_t wanted, uint64_t *length)
{
    uint64_t region = heap->first_with_room;
    while (region * REGION < heap->size && heap->used[region] == UINT32_MAX)
        region++;
    heap->first_with_room = region;
    if (region * REGION >= heap->size)
        return 0;
    int first = __builtin_ctz(~heap->used[region]);
    uint64_t offset = region * REGION + first * BLOCK;
    if (offset >= heap->size)
        return 0;
    uint64_t run = __builtin_ctzll((heap->used[region] | UINT64_C(1) << 32) >> first) * BLOCK;
    *length = LESSER(LESSER(run, ROUND_UP(wanted, BLOCK)), heap->size - offset);
    heap_mark(heap, offset, *length);
    heap->peak = GREATER(heap->peak, offset + *length);
    return offset;
}

static inline void heap_free(Heap *heap, uint64_t offset, uint64_t length)
{
    heap->used[offset / REGION] &= ~bits_of(offset, length);
    heap->first_with_room = LESSER(heap->first_with_room, offset / REGION);
}

static uint64_t heap_end_of_use(Heap *heap)
{
    uint64_t region = (heap->size - 1) / REGION;
    while (!heap->used[region])
        region--;
    return region * REGION + (32 - __builtin_clz(heap->used[region])) * BLOCK;
}
