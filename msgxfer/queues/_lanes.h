/* Two first-in, first-out lanes of items in one heap, under one lock.
 *
 * A lane is a list of nodes. A node is either a batch of small items, which are copied with the
 * lock held, or one large item, which is copied without it. Whoever is copying a large item holds a
 * mutex in its node, so that others can tell when that process has died.
 *
 * The lists are the truth, and each change to them is one store. The tails, the counts and the
 * bitmap follow from them, and whoever inherits the lock from a dead process works those out again.
 */
#include <poll.h>
#include <sys/socket.h>

#include "_heap.h"

#define MOST_SMALL (BLOCK / 2)
#define MOST_COMPACTED 256
#define RECEIPTS 8000
/* Memory that wasn't needed for so long is given back. */
#define IDLE_SECONDS 0.25

typedef enum { DONE, NOT_NOW, NO_MEMORY, NO_CAPACITY } Outcome;

/* An item is three runs of bytes, end to end. A batch has this before each. */
typedef struct {
    uint64_t header, pickle, payload, label;
} Item;

/* The start of a run of blocks. */
typedef struct {
    uint64_t next, length;
} Extent;

typedef struct {
    /* The rest of a large item follows in further extents. */
    Extent extent;
    uint64_t next;
    /* Of a batch: the offset of its first item, and in the upper half that of its end. */
    uint64_t span;
    bool is_batch, has_writer, has_reader, is_dropped, is_stalled;
} __attribute__((aligned(64))) Node;

typedef struct {
    Node node;
    Item item;
    /* How much a reader may copy. It reaches the item's size only when the item is committed. */
    uint64_t written;
    pthread_mutex_t writer, reader;
} __attribute__((aligned(64))) LargeNode;

typedef enum { SILENT, RUNG, MAYBE_RUNG } Bell;
typedef enum { ARRIVAL, ROOM, ALL_DONE, EVENTS } EventKind;

typedef struct {
    uint64_t head, tail;
    /* All items, with those being copied; their size; and those that a get could take at once. */
    uint64_t items, bytes, ready;
    /* Items taken, less calls of task_done. */
    int64_t undone;
    /* Whether a byte is in the socket of the readers, which makes it readable. */
    uint8_t bell;
    /* Whether a program has that descriptor. Until then, only a sleeper removes the byte. */
    bool is_watched;
    /* Whether the last thing to happen was a writer's death in mid-item. */
    bool is_cut_off;
    Event events[EVENTS] OWN_CACHE_LINE;
    /* It is full at `most_items`, and at `most_bytes` if it has `least_items`. */
    uint64_t most_items OWN_CACHE_LINE, most_bytes, least_items;
    uint64_t readers_closed, times_all_done;
} OWN_CACHE_LINE Lane;

typedef struct {
    pthread_mutex_t lock;
    bool needs_repair;
    Lane lanes[2];
    Heap heap OWN_CACHE_LINE;
    /* The label of the last item that each numbered reader took. */
    uint64_t receipts[RECEIPTS];
} Shared;

_Static_assert(sizeof(Shared) <= RESERVED, "the state fits in front of the first block");

/* One process's handle. The lock guards this too. */
typedef struct {
    Shared *shared;
    Mapping mapping;
    /* Where each lane's next small item is likely to be. */
    char *last_batch[2];
    /* How many sleepers to wake once the lock is released. */
    int wakes[2][EVENTS];
} Store;

static inline uint64_t size_of(const Item *item)
{
    return item->header + item->pickle + item->payload;
}

static inline uint64_t cost_of(const Item *item)
{
    return sizeof(Item) + ROUND_UP(size_of(item), 8);
}

static inline Node *node_at(Store *store, uint64_t at) { return address_of(&store->mapping, at); }
static inline uint32_t first_of(Node *batch) { return (uint32_t)batch->span; }
static inline uint32_t end_of(Node *batch) { return batch->span >> 32; }
static inline uint64_t span_from(uint64_t first, uint64_t end) { return first | end << 32; }
static inline Item *item_at(Node *batch, uint32_t at) { return (Item *)((char *)batch + at); }

static inline bool is_whole(LargeNode *large)
{
    return LOAD(large->written) == size_of(&large->item);
}

static inline bool is_ready(LargeNode *large)
{
    return is_whole(large) && !large->node.has_reader && !large->node.is_dropped;
}

static inline bool has_room(Lane *lane)
{
    bool has_bytes = lane->bytes < lane->most_bytes || lane->items < lane->least_items;
    return has_bytes && lane->items < lane->most_items;
}

static inline int64_t unfinished(Lane *lane) { return (int64_t)lane->items + lane->undone; }

/* Waking. */

static inline void notify(Store *store, Lane *lane, EventKind kind, int sleepers)
{
    int *wakes = &store->wakes[lane - store->shared->lanes][kind];
    *wakes = *wakes ? INT_MAX : sleepers;
}

static void notify_all(Store *store)
{
    for (int side = 0; side < 2; side++)
        for (EventKind kind = 0; kind < EVENTS; kind++)
            notify(store, &store->shared->lanes[side], kind, INT_MAX);
}

/* A join ends if that was ever so, even when more has been put by the time that it wakes. */
static void notify_if_all_done(Store *store, Lane *lane)
{
    if (unfinished(lane) <= 0) {
        lane->times_all_done++;
        notify(store, lane, ALL_DONE, INT_MAX);
    }
}

static inline void ring(Lane *lane, int socket)
{
    if (lane->bell != RUNG && send(socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) == 1)
        lane->bell = RUNG;
}

static inline void silence_if_empty(Lane *lane, int socket)
{
    char bytes[64];
    if (lane->bell != SILENT && !lane->ready && socket >= 0) {
        recv(socket, bytes, sizeof bytes, MSG_DONTWAIT);
        lane->bell = SILENT;
    }
}

/* Whether every copy of the socket's other end is closed. */
static bool has_hung_up(int socket)
{
    struct pollfd watch = {socket, 0, 0};
    return poll(&watch, 1, 0) > 0 && watch.revents & POLLHUP;
}

static bool wait_for_bell(int socket, double deadline)
{
    struct pollfd watch = {socket, POLLIN, 0};
    struct timespec length = sleep_before(deadline);
    return ppoll(&watch, 1, &length, NULL) > 0 && watch.revents & POLLHUP;
}

/* The lock. */

static void mark_extents(Store *store, uint64_t offset, bool is_used)
{
    while (offset) {
        Extent *extent = address_of(&store->mapping, offset);
        (is_used ? heap_mark : heap_free)(&store->shared->heap, offset, extent->length);
        offset = extent->next;
    }
}

static inline void count_in(Lane *lane, const Item *item, bool is_ready)
{
    lane->items++;
    lane->bytes += cost_of(item);
    lane->ready += is_ready;
}

static void repair(Store *store)
{
    heap_clear(&store->shared->heap);
    for (Lane *lane = store->shared->lanes; lane < store->shared->lanes + 2; lane++) {
        lane->tail = lane->items = lane->bytes = lane->ready = 0;
        lane->bell = MAYBE_RUNG;
        for (uint64_t offset = lane->head; offset; offset = node_at(store, offset)->next) {
            Node *node = node_at(store, offset);
            mark_extents(store, offset, true);
            lane->tail = offset;
            for (uint32_t at = first_of(node); at < end_of(node); at += cost_of(item_at(node, at)))
                count_in(lane, item_at(node, at), true);
            if (!node->is_batch && !node->is_dropped)
                count_in(lane, &((LargeNode *)node)->item, is_ready((LargeNode *)node));
        }
    }
    notify_all(store);
    PUBLISH(store->shared->needs_repair, false);
}

static inline void store_unlock(Store *store)
{
    int wakes[2][EVENTS];
    memcpy(wakes, store->wakes, sizeof wakes);
    memset(store->wakes, 0, sizeof wakes);
    pthread_mutex_unlock(&store->shared->lock);
    for (int side = 0; side < 2; side++)
        for (EventKind kind = 0; kind < EVENTS; kind++)
            if (wakes[side][kind])
                event_signal(&store->shared->lanes[side].events[kind], wakes[side][kind]);
}

static inline Outcome after_locking(Store *store, int outcome)
{
    Shared *shared = store->shared;
    if (outcome == EOWNERDEAD)
        PUBLISH(shared->needs_repair, true);
    if (!mutex_was_taken(&shared->lock, outcome))
        return NOT_NOW;
    uint64_t size = shared->heap.size;
    if (size > store->mapping.mapped && !map_up_to(&store->mapping, size)) {
        store_unlock(store);
        return NO_MEMORY;
    }
    if (shared->needs_repair)
        repair(store);
    return DONE;
}

/* Another core has most of what a call touches, so it is all fetched at once. */
static inline void prefetch_lane(Store *store, Lane *lane)
{
    prefetch_to_write(&store->shared->lock);
    prefetch_to_write(lane);
    char *batch = LOAD(store->last_batch[lane - store->shared->lanes]);
    for (int line = 0; batch && line < 4; line++)
        prefetch_to_write(batch + 64 * line);
}

static inline Outcome store_try_lock(Store *store)
{
    return after_locking(store, mutex_spin(&store->shared->lock));
}

static Outcome store_lock_briefly(Store *store)
{
    return after_locking(store, mutex_wait(&store->shared->lock));
}

static Outcome store_lock(Store *store)
{
    Outcome outcome = store_try_lock(store);
    while (outcome == NOT_NOW)
        outcome = store_lock_briefly(store);
    return outcome;
}

static Outcome store_open(Store *store, int file)
{
    store->mapping.file = file;
    if (!map_up_to(&store->mapping, RESERVED))
        return NO_MEMORY;
    store->shared = address_of(&store->mapping, 0);
    return DONE;
}

/* Returns an errno. */
static int store_format(Store *store, uint64_t capacity)
{
    Shared *shared = store->shared;
    if (!allocate_pages(&store->mapping, 0, 1))
        return errno;
    shared->heap.capacity = capacity / BLOCK * BLOCK;
    shared->heap.size = shared->heap.touched = RESERVED;
    heap_clear(&shared->heap);
    int error = mutex_init(&shared->lock);
    return error ? error : mutex_init(&shared->heap.resizing);
}

/* Nodes. All of this needs the lock. */

static Node *new_node(Store *store, uint64_t wanted, uint64_t *offset)
{
    uint64_t length;
    if (!(*offset = heap_take(&store->shared->heap, wanted, &length)))
        return NULL;
    Node *node = node_at(store, *offset);
    *node = (Node){.extent.length = length};
    return node;
}

static void link_node(Store *store, Lane *lane, uint64_t offset)
{
    PUBLISH(*(lane->tail ? &node_at(store, lane->tail)->next : &lane->head), offset);
    lane->tail = offset;
}

static void unlink_node(Store *store, Lane *lane, uint64_t previous, uint64_t offset)
{
    uint64_t *link = previous ? &node_at(store, previous)->next : &lane->head;
    PUBLISH(*link, node_at(store, offset)->next);
    if (lane->tail == offset)
        lane->tail = previous;
    mark_extents(store, offset, false);
}

static inline void count_out(Store *store, Lane *lane, const Item *item)
{
    bool was_full = !has_room(lane);
    lane->items--;
    lane->bytes -= cost_of(item);
    if (was_full && has_room(lane))
        notify(store, lane, ROOM, 1);
}

static void drop(Store *store, Lane *lane, LargeNode *large, bool was_taken)
{
    if (large->node.is_dropped)
        return;
    PUBLISH(large->node.is_dropped, true);
    lane->undone += was_taken;
    count_out(store, lane, &large->item);
    notify_if_all_done(store, lane);
}

/* An item whose reader died isn't offered again: it may be what used up that reader's memory. */
static void bury_dead(Store *store, Lane *lane, LargeNode *large)
{
    if (large->node.has_writer && mutex_is_abandoned(&large->writer)) {
        if (!is_whole(large) && !large->node.is_dropped) {
            lane->is_cut_off = true;
            drop(store, lane, large, false);
        }
        PUBLISH(large->node.has_writer, false);
    }
    if (large->node.has_reader && mutex_is_abandoned(&large->reader)) {
        drop(store, lane, large, false);
        PUBLISH(large->node.has_reader, false);
    }
}

/* Returns the first node with a ready item, or else one that is being written and has no reader,
 * or else 0. It frees the spent nodes that it passes, and `to_the_end` passes all. */
static uint64_t sweep(Store *store, Lane *lane, bool to_the_end)
{
    uint64_t previous = 0, in_progress = 0, next;
    for (uint64_t offset = lane->head; offset; offset = next) {
        Node *node = node_at(store, offset);
        bool is_spent;
        next = node->next;
        if (node->is_batch) {
            bool is_empty = first_of(node) == end_of(node);
            if (!is_empty && !to_the_end)
                return offset;
            is_spent = is_empty && (next || offset >= KEPT);
        } else {
            bury_dead(store, lane, (LargeNode *)node);
            if (is_ready((LargeNode *)node) && !to_the_end)
                return offset;
            if (!(in_progress || node->has_reader || node->is_dropped || node->is_stalled))
                in_progress = offset;
            is_spent = node->is_dropped && !node->has_writer && !node->has_reader;
        }
        if (is_spent)
            unlink_node(store, lane, previous, offset);
        else
            previous = offset;
    }
    return in_progress;
}

static inline void announce(Store *store, Lane *lane, int socket)
{
    lane->is_cut_off = false;
    notify(store, lane, ARRIVAL, 1);
    ring(lane, socket);
}

/* Only one sleeper is woken when a lane stops being full, though there may be room for many. */
static inline void pass_on_room(Store *store, Lane *lane)
{
    if (LOAD(lane->events[ROOM].has_sleepers) && has_room(lane))
        notify(store, lane, ROOM, 1);
}

/* Small items. */

/* Returns the place for the item's bytes, or NULL if the heap has to grow. */
static inline char *begin_small(Store *store, Lane *lane, const Item *item)
{
    Node *batch = lane->tail ? node_at(store, lane->tail) : NULL;
    if (!batch || !batch->is_batch || end_of(batch) + cost_of(item) > BLOCK) {
        uint64_t offset;
        if (!(batch = new_node(store, BLOCK, &offset)))
            return NULL;
        batch->is_batch = true;
        batch->span = span_from(sizeof(Node), sizeof(Node));
        link_node(store, lane, offset);
    }
    Item *place = item_at(batch, end_of(batch));
    *place = *item;
    return (char *)(place + 1);
}

static inline void commit_small(Store *store, Lane *lane, const Item *item, int socket)
{
    Node *batch = node_at(store, lane->tail);
    PUBLISH(batch->span, span_from(first_of(batch), end_of(batch) + cost_of(item)));
    PUBLISH(store->last_batch[lane - store->shared->lanes], (char *)batch);
    count_in(lane, item, true);
    announce(store, lane, socket);
    pass_on_room(store, lane);
}

static inline Item *first_item(Node *node)
{
    return node->is_batch ? item_at(node, first_of(node)) : &((LargeNode *)node)->item;
}

static inline void remove_small(Store *store, Lane *lane, Node *batch, int socket)
{
    Item *item = first_item(batch);
    uint32_t first = first_of(batch) + cost_of(item), end = end_of(batch);
    if (first == end)
        first = end = sizeof(Node);
    PUBLISH(batch->span, span_from(first, end));
    PUBLISH(store->last_batch[lane - store->shared->lanes], (char *)batch);
    lane->undone++;
    lane->ready--;
    count_out(store, lane, item);
    if (lane->is_watched)
        silence_if_empty(lane, socket);
}

/* The heap's size. These take the lock themselves. */

static Outcome store_grow(Store *store, uint64_t size_seen, uint64_t wanted)
{
    Heap *heap = &store->shared->heap;
    Outcome outcome = DONE;
    while (!mutex_was_taken(&heap->resizing, mutex_wait(&heap->resizing)))
        continue;
    uint64_t size = heap->size;
    uint64_t end = size < REGION ? LESSER(REGION, size + ROUND_UP(wanted, BLOCK)) : size + REGION;
    end = LESSER(end, heap->capacity);
    if (size != size_seen)
        goto leave;
    if (end == size) {
        outcome = NO_CAPACITY;
        goto leave;
    }
    if ((outcome = store_lock(store)) != DONE)
        goto leave;
    bool is_mapped = map_up_to(&store->mapping, end);
    PUBLISH(heap->touched, GREATER(heap->touched, end));
    store_unlock(store);
    if (!is_mapped || !add_pages(&store->mapping, size, end - size))
        outcome = NO_MEMORY;
    else if ((outcome = store_lock(store)) == DONE) {
        heap->size = end;
        store_unlock(store);
    }
leave:
    pthread_mutex_unlock(&heap->resizing);
    return outcome;
}

static inline bool holds_extra_memory(Store *store)
{
    return LOAD(store->shared->heap.touched) > KEPT;
}

/* Needs the lock. Without it, a sentinel that is left over would keep all the memory below it. */
static void compact(Store *store, Lane *lane, uint64_t end)
{
    bool is_short = lane->items <= MOST_COMPACTED;
    sweep(store, lane, is_short);
    for (uint64_t *link = &lane->head; is_short && *link; link = &node_at(store, *link)->next) {
        uint64_t from = *link, to;
        Node *batch = node_at(store, from);
        if (from < end || !batch->is_batch || !new_node(store, BLOCK, &to))
            continue;
        if (to < from) {
            memcpy(node_at(store, to), batch, end_of(batch));
            PUBLISH(*link, to);
            lane->tail = lane->tail == from ? to : lane->tail;
        }
        heap_free(&store->shared->heap, GREATER(from, to), BLOCK);
    }
}

/* Gives back the pages that weren't needed lately, or with `at_once` all that aren't in use. */
static void store_trim(Store *store, bool at_once)
{
    Heap *heap = &store->shared->heap;
    if (!mutex_was_taken(&heap->resizing, pthread_mutex_trylock(&heap->resizing)))
        return;
    bool is_due = at_once || now() >= heap->trimmed_at + IDLE_SECONDS;
    if (is_due && store_lock_briefly(store) == DONE) {
        uint64_t needed = at_once ? KEPT : GREATER(heap->peak, KEPT);
        compact(store, &store->shared->lanes[0], needed);
        compact(store, &store->shared->lanes[1], needed);
        uint64_t end = GREATER(heap_end_of_use(heap), needed);
        heap->size = LESSER(heap->size, end > REGION ? ROUND_UP(end, REGION) : end);
        heap->peak = 0;
        heap->trimmed_at = now();
        store_unlock(store);
        if (heap->touched > heap->size)
            remove_pages(&store->mapping, heap->size, heap->touched);
        PUBLISH(heap->touched, heap->size);
    }
    pthread_mutex_unlock(&heap->resizing);
}
