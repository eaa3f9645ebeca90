/* Probes of an open device, and checked transfers shaped like perftest's, on the tests' harness. */
#include "offloads.h"
#include "probe.h"

#include <unistd.h>

static void *pages;
static size_t pages_length;

static void register_and_deregister(void)
{
    CHECK_EQ(ibv_dereg_mr(region_over(default_pd, pages, pages_length, FULL_ACCESS).mr), 0);
}

SOLO_CASE(ibv_reg_mr)
{
    pages_length = wanted_length();
    pages = small_pages(pages_length);
    report_time_of(register_and_deregister);
}

CASE(idle_cpu)
{
    check_connection(connected());
    usleep(100000);
    double start = now(), busy = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    usleep(400000);
    if (parent)
        report((seconds_on(CLOCK_PROCESS_CPUTIME_ID) - busy) / (now() - start));
}

/* Keeps `window` requests in flight as perftest does, but gives each message a place of its own. */
static void move_and_check(enum ibv_wr_opcode op, size_t window, bool dynamic)
{
    size_t length = wanted_length(), messages = length < 64 * KIB ? 1024 : 1 + 64 * MIB / length;
    if (getenv("MESSAGES"))
        messages = atoi(getenv("MESSAGES"));
    /* perftest's latency tests put small writes and sends inline. */
    bool inlined = window == 1 && op != READ && length <= 200;
    struct options options = OPTIONS(.depth = messages, .max_inline = inlined ? length : 0);
    struct endpoint *e = dynamic ? connect_dynamically(options) : connect_to_peer(create_endpoint(options));
    struct region region = new_region(messages * length);
    if (is_source(op))
        fill(region.bytes, region.length, 1);
    for (size_t i = 0; !parent && op == SEND && i < messages; i++)
        post_receive(e, i, local(&region, i * length, length));
    region = shared(region);

    for (size_t posted = 0, done = 0; done < messages && (parent || op == SEND); done++) {
        for (; parent && posted < messages && posted - done < window; posted++)
            post(e, op, .local = local(&region, posted * length, length), .id = posted,
                 .remote = remote(&region, posted * length),
                 .flags = inlined ? IBV_SEND_INLINE : 0);
        CHECK_EQ(expect_success(e).wr_id, done);
    }
    barrier();
    CHECK_FILLED(region.bytes, region.length, 1);
}

#define LIKE(program, op, window)                                                                  \
    CASE(like_##program)                                                                           \
    {                                                                                              \
        move_and_check(op, window, false);                                                         \
    }                                                                                              \
    CASE(like_##program##_dc)                                                                      \
    {                                                                                              \
        move_and_check(op, window, true);                                                          \
    }

LIKE(ib_write_bw, WRITE, 128)
LIKE(ib_read_bw, READ, 128)
LIKE(ib_send_bw, SEND, 128)
LIKE(ib_write_lat, WRITE, 1)
LIKE(ib_read_lat, READ, 1)
LIKE(ib_send_lat, SEND, 1)

static void send_datagrams_and_check(size_t window)
{
    size_t length = wanted_length(), messages = 1024, header = sizeof(struct ibv_grh);
    struct endpoint *e = connected(.type = IBV_QPT_UD, .depth = messages, .max_sge = 2);
    struct region region = new_region(messages * length), headers = new_region(header);
    if (parent)
        fill(region.bytes, region.length, 1);
    for (size_t i = 0; !parent && i < messages; i++)
        post_receive_list(e, i, (struct ibv_sge[]){whole(&headers), local(&region, i * length, length)}, 2);
    struct ibv_ah_attr path = {.dlid = e->peer.lid, .port_num = PORT};
    struct destination to = {ibv_create_ah(default_pd, &path), e->peer.qpn, QKEY};
    barrier();

    for (size_t posted = 0, done = 0; done < messages; done++) {
        for (; parent && posted < messages && posted - done < window; posted++)
            post(e, SEND, .local = local(&region, posted * length, length), .id = posted, .to = to);
        CHECK_EQ(expect_success(e).wr_id, done);
    }
    CHECK_FILLED(region.bytes, region.length, 1);
}

CASE(like_ib_send_bw_ud)
{
    send_datagrams_and_check(128);
}

CASE(like_ib_send_lat_ud)
{
    send_datagrams_and_check(1);
}

/* The first word counts, and each of the others takes what one addition fetched. */
static void add_and_check(size_t window)
{
    size_t additions = 1024, size = sizeof(uint64_t);
    struct endpoint *e = connected(.access = IBV_ACCESS_REMOTE_ATOMIC);
    uint64_t *words = calloc(1 + additions, size);
    struct region region = shared(region_over(default_pd, words, (1 + additions) * size,
                                              FULL_ACCESS | IBV_ACCESS_REMOTE_ATOMIC));
    for (size_t posted = 0, done = 0; parent && done < additions; done++) {
        for (; posted < additions && posted - done < window; posted++) {
            struct ibv_sge result = local(&region, (1 + posted) * size, size);
            struct ibv_send_wr *refused, wr = {
                .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .send_flags = IBV_SEND_SIGNALED,
                .sg_list = &result, .num_sge = 1,
                .wr.atomic = {region.peer.addr, .compare_add = 1, .rkey = region.peer.lkey}};
            CHECK_EQ(ibv_post_send(e->qp, &wr, &refused), 0);
        }
        expect_success(e);
        CHECK_EQ(words[1 + done], done);
    }
    barrier();
    CHECK_EQ(words[0], parent ? 0 : additions);
}

CASE(like_ib_atomic_bw)
{
    add_and_check(128);
}

CASE(like_ib_atomic_lat)
{
    add_and_check(1);
}
