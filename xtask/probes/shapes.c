/* A stream of requests in an awkward shape. It reports the time for each, and checks the bytes.
 *
 * These variables give the shape:
 *     WINDOW         requests in flight for each thread
 *     QUEUE_PAIRS    taken in turns
 *     PEERS          processes that the queue pairs lead to
 *     THREADS        each with its share of the queue pairs, and a CQ of its own
 *     PIECES         in each gather list
 *     SKEW           bytes by which the requester's memory is off a page, and twice that the peer's
 *     SLOTS          places that messages take in turns, so that the memory is cold
 */
#include "probe.h"
#include "verbs.h"

#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_LANES = 16384, MAX_PIECES = 30, MAX_THREADS = 16, CQ_DEPTH = 1 << 16 };

/* One connection. */
struct lane {
    struct endpoint *end;
    size_t messages;
};

/* What all the processes see. The requester is side 0. */
static struct {
    pthread_barrier_t barrier;
    atomic_bool is_over;
    struct address addresses[2][MAX_LANES];
    struct ibv_sge memory[MAX_LANES];
    size_t messages[MAX_LANES];
} *board;

static enum ibv_wr_opcode op;
static size_t length, window, lane_count, peers, threads, pieces, skew, slots, depth;
static struct lane lanes[MAX_LANES];
static struct region region;

static size_t setting(const char *name, size_t usual)
{
    return getenv(name) ? strtoull(getenv(name), NULL, 0) : usual;
}

static void meet_all(void)
{
    pthread_barrier_wait(&board->barrier);
}

/* The requester lists its pieces backwards, so that no two make one. This undoes that. */
static void reverse_pieces(uint8_t *slot)
{
    size_t piece = length / pieces;
    for (size_t i = 0; parent && i < pieces / 2 * piece; i++) {
        uint8_t *other = slot + (pieces - 1 - i / piece) * piece + i % piece, byte = slot[i];
        slot[i] = *other, *other = byte;
    }
}

/* Connects every `step`th lane from `first`, with `cq_count` CQs between them. */
static void connect_lanes(size_t first, size_t step, size_t cq_count)
{
    size_t offset = parent ? skew : 2 * skew, span = (offset + slots * length + PAGE) / PAGE * PAGE;
    region = region_over(default_pd, (uint8_t *)small_pages(span) + offset, slots * length, FULL_ACCESS);
    for (size_t slot = 0; is_source(op) && slot < slots; slot++) {
        fill(region.bytes + slot * length, length, slot);
        reverse_pieces(region.bytes + slot * length);
    }
    struct ibv_cq *cqs[MAX_THREADS];
    for (size_t i = 0; i < cq_count; i++)
        CHECK((cqs[i] = ibv_create_cq(default_pd->context, parent ? window : CQ_DEPTH, NULL, NULL, 0)));
    for (size_t i = first; i < lane_count; i += step) {
        lanes[i].end = new_endpoint(.cq = cqs[i % cq_count], .depth = depth, .max_sge = pieces);
        board->addresses[!parent][i] = lanes[i].end->address;
        if (!parent)
            board->memory[i] = exposed(&region, 0);
    }
    meet_all();
    for (size_t i = first; i < lane_count; i += step) {
        lanes[i].end->peer = board->addresses[parent][i];
        bring_up_to(lanes[i].end, IBV_QPS_RTS);
    }
}

static void check_bytes(size_t messages)
{
    CHECK(messages != 0);
    for (size_t slot = 0; slot < slots && slot < messages; slot++) {
        reverse_pieces(region.bytes + slot * length);
        CHECK_FILLED(region.bytes + slot * length, length, slot);
    }
}

static void await_message(size_t lane)
{
    post_receive(lanes[lane].end, lane, local(&region, lanes[lane].messages++ % slots * length, length));
}

static _Noreturn void respond(size_t first)
{
    parent = false;
    CHECK(!prctl(PR_SET_PDEATHSIG, SIGKILL));
    default_pd = open_domain();
    connect_lanes(first, peers, 1);
    for (size_t i = first; op == SEND && i < lane_count; i += peers)
        while (lanes[i].messages < depth)
            await_message(i);
    meet_all();
    for (struct ibv_wc wc; op == SEND && !board->is_over;) {
        if (poll_once(lanes[first].end, &wc)) {
            CHECK_EQ(wc.status, IBV_WC_SUCCESS);
            await_message(wc.wr_id);
        }
    }
    meet_all();
    check_bytes(board->messages[first]);
    exit(0);
}

static void post_on(size_t lane)
{
    size_t offset = lanes[lane].messages++ % slots * length, piece = length / pieces;
    struct ibv_sge list[MAX_PIECES], theirs = board->memory[lane];
    for (size_t i = 0; i < pieces; i++)
        list[i] = local(&region, offset + (pieces - 1 - i) * piece, piece);
    theirs.addr += offset;
    post(lanes[lane].end, op, .list = list, .count = pieces, .remote = theirs);
}

/* Keeps a thread's window full for a while, and until each of its lanes has had a turn. */
static void *stream(void *thread)
{
    size_t first = (size_t)thread, lane = first, posted = 0, done = 0, next_look = 0;
    double end = now() + 0.2;
    for (bool goes_on = true; goes_on || done < posted;) {
        for (; goes_on && posted - done < window; posted++) {
            post_on(lane);
            lane = lane + threads < lane_count ? lane + threads : first;
        }
        struct ibv_wc wcs[16];
        int found = ibv_poll_cq(lanes[first].end->cq, COUNT(wcs), wcs);
        for (int i = 0; i < found; i++, done++)
            CHECK_EQ(wcs[i].status, IBV_WC_SUCCESS);
        /* Growing steps keep the clock out of the figure. */
        if (goes_on && done > next_look) {
            goes_on = posted < lane_count || now() < end;
            next_look = done + done / 16;
        }
    }
    return (void *)done;
}

static double seconds_each(void)
{
    pthread_t ids[MAX_THREADS];
    double start = now();
    for (size_t i = 1; i < threads; i++)
        CHECK(!pthread_create(&ids[i], NULL, stream, (void *)i));
    size_t messages = (size_t)stream(0);
    for (size_t i = 1; i < threads; i++) {
        void *done;
        CHECK(!pthread_join(ids[i], &done));
        messages += (size_t)done;
    }
    return (now() - start) / messages;
}

static void read_shape(void)
{
    length = wanted_length();
    window = setting("WINDOW", length > 16 * MIB ? 2 : 64);
    peers = setting("PEERS", 1);
    threads = setting("THREADS", 1);
    lane_count = setting("QUEUE_PAIRS", peers * threads);
    pieces = setting("PIECES", 1);
    skew = setting("SKEW", 0);
    slots = setting("SLOTS", 1);
    /* Completions of different peers come in any order, so one lane may hold a whole window. */
    depth = peers == 1 && lane_count >= window * threads ? 4 : 2 * window;
    CHECK(lane_count <= MAX_LANES && threads <= MAX_THREADS && pieces <= MAX_PIECES);
    CHECK(length % pieces == 0);
}

static void time_shape(enum ibv_wr_opcode wanted)
{
    op = wanted;
    read_shape();
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t between_processes;
    CHECK(board != MAP_FAILED && !pthread_barrierattr_init(&between_processes));
    CHECK(!pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED));
    CHECK(!pthread_barrier_init(&board->barrier, &between_processes, peers + 1));
    for (size_t i = 0; i < peers; i++)
        if (!fork())
            respond(i);
    connect_lanes(0, 1, threads);
    meet_all();
    /* The first round makes the links, and lets the scheduler place the processes. */
    seconds_each();
    double figure = seconds_each();
    for (size_t i = 0; i < lane_count; i++)
        board->messages[i] = lanes[i].messages;
    board->is_over = true;
    meet_all();
    check_bytes(lanes[0].messages);
    for (int status; wait(&status) > 0;)
        CHECK_EQ(status, 0);
    report(figure);
}

SOLO_CASE(writes)
{
    time_shape(WRITE);
}

SOLO_CASE(reads)
{
    time_shape(READ);
}

SOLO_CASE(sends)
{
    time_shape(SEND);
}
