/* Copying a large item into or out of its node, without the lock.
 *
 * A reader with nothing else to take follows the writer, so that both copy at once. The item stays
 * in its lane until it has been read whole, so a reader can give up at any point and lose nothing.
 */
#include "../transports/shm/_ring_copy.h"
#include "_lanes.h"

/* The writer tells the reader of its progress this often. */
#define STEP (UINT64_C(1) << 16)
#define EXTENT_LEAD 64
#define FOLLOWER_SPIN 100e-6
#define FOLLOWER_SLEEP 50e-6
/* A reader gives up on a writer that makes no progress for so long. It may be stopped, or dead. */
#define LONGEST_STALL 0.05

static __thread CopyTuner write_tuner, read_tuner;

typedef struct {
    LargeNode *large;
    Extent *extent;
    char *place;
    /* What is left of the extent, and how much of the item has been copied. */
    uint64_t room, done;
} Transfer;

static inline Transfer transfer_of(Node *node)
{
    LargeNode *large = (LargeNode *)node;
    uint64_t room = node->extent.length - sizeof *large;
    return (Transfer){large, &node->extent, (char *)(large + 1), room, 0};
}

static inline void enter_extent(Transfer *transfer, Extent *extent)
{
    transfer->extent = extent;
    transfer->place = (char *)extent + EXTENT_LEAD;
    transfer->room = extent->length - EXTENT_LEAD;
}

static inline void advance(Transfer *transfer, uint64_t count)
{
    transfer->place += count;
    transfer->room -= count;
    transfer->done += count;
}

/* These four need the lock. */

static bool
begin_writing(Store *store, Lane *lane, const Item *item, int socket, Transfer *transfer)
{
    uint64_t offset;
    Node *node = new_node(store, sizeof(LargeNode) + size_of(item), &offset);
    if (!node)
        return false;
    *transfer = transfer_of(node);
    LargeNode *large = transfer->large;
    large->item = *item;
    large->written = 0;
    mutex_init(&large->writer);
    mutex_init(&large->reader);
    pthread_mutex_lock(&large->writer);
    node->has_writer = true;
    link_node(store, lane, offset);
    count_in(lane, item, false);
    notify(store, lane, ARRIVAL, 1);
    /* A program that watches the descriptor is told only of what is sure to arrive. */
    if (!lane->is_watched)
        ring(lane, socket);
    pass_on_room(store, lane);
    return true;
}

static void end_writing(Store *store, Lane *lane, LargeNode *large, bool commits, int socket)
{
    if (!commits)
        drop(store, lane, large, false);
    else if (!large->node.is_dropped) {
        PUBLISH(large->written, size_of(&large->item));
        lane->ready += !large->node.has_reader;
        announce(store, lane, socket);
    }
    pthread_mutex_unlock(&large->writer);
    PUBLISH(large->node.has_writer, false);
    if (large->node.is_dropped)
        sweep(store, lane, !commits);
}

static void begin_reading(Lane *lane, Node *node, Transfer *transfer)
{
    *transfer = transfer_of(node);
    /* A reader can have died just after this line, and before the last. */
    mutex_was_taken(&transfer->large->reader, pthread_mutex_lock(&transfer->large->reader));
    lane->ready -= is_ready(transfer->large);
    PUBLISH(node->has_reader, true);
}

static void end_reading(Store *store, Lane *lane, LargeNode *large, bool takes, int socket)
{
    if (takes)
        drop(store, lane, large, true);
    pthread_mutex_unlock(&large->reader);
    PUBLISH(large->node.has_reader, false);
    if (is_ready(large)) {
        lane->ready++;
        notify(store, lane, ARRIVAL, 1);
    }
    sweep(store, lane, false);
    if (lane->is_watched)
        silence_if_empty(lane, socket);
}

/* The rest can wait, and is called without the lock. */

/* For a process that can't take the lock. Others then do as if it had died. */
static void abandon_writing(LargeNode *large) { pthread_mutex_unlock(&large->writer); }
static void abandon_reading(LargeNode *large) { pthread_mutex_unlock(&large->reader); }

static Outcome extend(Store *store, Transfer *transfer)
{
    uint64_t wanted = EXTENT_LEAD + size_of(&transfer->large->item) - transfer->done;
    Outcome outcome;
    while ((outcome = store_lock(store)) == DONE) {
        uint64_t size = store->shared->heap.size, length;
        uint64_t offset = heap_take(&store->shared->heap, wanted, &length);
        if (offset) {
            Extent *extent = address_of(&store->mapping, offset);
            *extent = (Extent){0, length};
            PUBLISH(transfer->extent->next, offset);
            enter_extent(transfer, extent);
        }
        store_unlock(store);
        if (offset || (outcome = store_grow(store, size, wanted)) != DONE)
            break;
    }
    return outcome;
}

static Outcome write_bytes(Store *store, Transfer *transfer, const char *from, uint64_t count)
{
    uint64_t most = size_of(&transfer->large->item) - 1;
    while (count) {
        Outcome outcome = transfer->room ? DONE : extend(store, transfer);
        if (outcome != DONE)
            return outcome;
        uint64_t step = LESSER(LESSER(count, transfer->room), STEP);
        copy_into_ring(&write_tuner, transfer->place, from, step);
        advance(transfer, step);
        PUBLISH(transfer->large->written, LESSER(transfer->done, most));
        from += step;
        count -= step;
    }
    return DONE;
}

static bool await_writer(Transfer *transfer, double deadline)
{
    LargeNode *large = transfer->large;
    double start = now();
    while (LOAD(large->written) == transfer->done) {
        double time = now();
        if (time > start + LONGEST_STALL)
            PUBLISH(large->node.is_stalled, true);
        if (time > deadline || LOAD(large->node.is_stalled) || LOAD(large->node.is_dropped))
            return false;
        struct timespec length = as_timespec(FOLLOWER_SLEEP);
        if (time > start + FOLLOWER_SPIN)
            nanosleep(&length, NULL);
        else
            sched_yield();
    }
    return true;
}

static inline bool can_read_at_once(Transfer *transfer, uint64_t count)
{
    return count <= transfer->room && transfer->done + count <= LOAD(transfer->large->written);
}

static Outcome
read_bytes(Store *store, Transfer *transfer, char *to, uint64_t count, double deadline)
{
    while (count) {
        uint64_t available = LOAD(transfer->large->written) - transfer->done;
        if (!available) {
            if (!await_writer(transfer, deadline))
                return NOT_NOW;
            continue;
        }
        if (!transfer->room) {
            uint64_t offset = transfer->extent->next;
            if (offset >= LOAD(store->mapping.mapped)) {
                if (store_lock(store) != DONE) /* That maps what the heap has grown by. */
                    return NO_MEMORY;
                store_unlock(store);
            }
            enter_extent(transfer, address_of(&store->mapping, offset));
        }
        uint64_t step = LESSER(LESSER(count, transfer->room), LESSER(available, STEP));
        copy_from_ring(&read_tuner, to, transfer->place, step, count);
        advance(transfer, step);
        to += step;
        count -= step;
    }
    return DONE;
}
