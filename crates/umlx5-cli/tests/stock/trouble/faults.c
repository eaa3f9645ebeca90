/* What a program sees of each injected fault. faults.rs says which one each case runs under. */
#include "offloads.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

/* Runs `umlx5 fault` on this process. */
static void inject(const char *spec)
{
    char line[128];
    snprintf(line, sizeof line, "./umlx5 fault --pid %d %s >/dev/null", getpid(), spec);
    CHECK_EQ(system(line), 0);
}

static struct ibv_mr *register_pages(size_t count, unsigned more_access)
{
    void *pages = map_pages(count * PAGE, PROT_READ | PROT_WRITE);
    return ibv_reg_mr(default_pd, pages, count * PAGE, FULL_ACCESS | more_access);
}

SOLO_CASE(third_registration_fails)
{
    CHECK(register_pages(1, 0) && register_pages(1, 0));
    CHECK_REFUSED(register_pages(1, 0), ENOMEM);
    CHECK(register_pages(1, 0));
}

SOLO_CASE(second_umr_fails)
{
    CHECK(register_pages(1, 0));
    CHECK_REFUSED(register_pages(1, 0), EFAULT);
    CHECK(register_pages(1, 0));
}

/* The harness has allocated the first. */
SOLO_CASE(third_domain_fails)
{
    CHECK(ibv_alloc_pd(default_pd->context));
    CHECK_REFUSED(ibv_alloc_pd(default_pd->context), EIO);
    CHECK(ibv_alloc_pd(default_pd->context));
    inject("fail-command=1");
    CHECK_REFUSED(ibv_create_cq(default_pd->context, 1, NULL, NULL, 0), EIO);
}

SOLO_CASE(commands_take_20_ms)
{
    double start = now();
    CHECK(ibv_alloc_pd(default_pd->context));
    CHECK(now() - start >= 0.02);
}

/* Each request waits for a receive and is tried many times, but counts once. */
CASE(third_request_fails)
{
    struct endpoint *e = connected();
    struct region region = new_region(MIB);
    for (int i = 0; parent && i < 4; i++)
        post(e, SEND, .local = whole(&region));
    for (int i = 0; i < 2; i++) {
        if (!parent)
            linger(), post_receive(e, 0, whole(&region));
        expect_success(e);
    }
    if (parent)
        expect(e, IBV_WC_LOC_QP_OP_ERR), expect(e, IBV_WC_WR_FLUSH_ERR);
}

SOLO_CASE(sixteen_pages_can_be_locked)
{
    CHECK(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){16 * PAGE, 16 * PAGE}));
    struct ibv_mr *first = register_pages(10, 0);
    CHECK(first);
    CHECK_REFUSED(ibv_reg_mr(default_pd, first->addr, 7 * PAGE, 0), ENOMEM);
    CHECK_REFUSED(ibv_reg_mr(open_domain(), first->addr, 7 * PAGE, 0), ENOMEM);
    CHECK_REFUSED(ibv_create_cq(default_pd->context, 1000, NULL, NULL, 0), ENOMEM);
    CHECK(register_pages(6, 0));

    struct ibv_mr *paged = register_pages(100, IBV_ACCESS_ON_DEMAND);
    CHECK(paged);
    struct ibv_sge all = {(uintptr_t)paged->addr, paged->length, paged->lkey};
    CHECK_EQ(ibv_advise_mr(default_pd, IBV_ADVISE_MR_ADVICE_PREFETCH, IBV_ADVISE_MR_FLAG_FLUSH, &all, 1), 0);

    CHECK_EQ(ibv_dereg_mr(first), 0);
    CHECK(register_pages(10, 0));
}

SOLO_CASE(locked_pages_are_given_back)
{
    struct ibv_pd *pd = open_devx_domain();
    uint8_t *pages = map_pages(10 * PAGE, PROT_READ | PROT_WRITE);
    for (int round = 0; round < 3; round++) {
        struct mlx5dv_devx_umem *umem = mlx5dv_devx_umem_reg(pd->context, pages, 10 * PAGE, 0);
        CHECK(umem);
        CHECK_REFUSED(mlx5dv_devx_umem_reg(pd->context, pages, 10 * PAGE, 0), ENOMEM);
        CHECK_EQ(mlx5dv_devx_umem_dereg(umem), 0);
        struct ibv_mr *large = region_over(pd, pages, 10 * PAGE, 0).mr;
        region_over(pd, pages, PAGE, 0);
        CHECK_EQ(ibv_dereg_mr(large), 0);
    }
}

SOLO_CASE(what_is_held_back_goes_on)
{
    struct endpoint *e = new_endpoint();
    connect_locally(e, e);
    inject("delay=1h");
    post(e, WRITE);
    expect_nothing(e);
    inject("none");
    expect_success(e);

    inject("slow-firmware=1h");
    char line[128];
    snprintf(line, sizeof line, "sleep 0.1 && ./umlx5 fault --pid %d none >/dev/null &", getpid());
    CHECK_EQ(system(line), 0);
    CHECK(ibv_alloc_pd(default_pd->context));
}

SOLO_CASE(devx_hears_of_the_port)
{
    enum { PORT_CHANGE = 9, DOWN = 1, COOKIE = 5 };
    struct mlx5dv_devx_event_channel *channel = mlx5dv_devx_create_event_channel(open_devx_domain()->context, 0);
    CHECK(!mlx5dv_devx_subscribe_devx_event(channel, NULL, 2, (uint16_t[]){PORT_CHANGE}, COOKIE));
    inject("port-down");
    struct {
        uint64_t cookie;
        uint8_t entry[64];
    } event;
    CHECK_EQ(mlx5dv_devx_get_event(channel, (void *)&event, sizeof event), sizeof event);
    CHECK(event.cookie == COOKIE && event.entry[1] == PORT_CHANGE && event.entry[3] == DOWN);
    CHECK_EQ(event.entry[40] >> 4, PORT);
}

CASE(connection_carries_everything)
{
    struct endpoint *e = connected(.timeout = 8);
    for (int round = 0; round < 20; round++)
        check_connection(e);
}

/* Prints which of 64 messages arrive. */
SOLO_CASE(unreliable_messages_that_arrive)
{
    struct endpoint *e = new_endpoint(.type = IBV_QPT_UC);
    connect_locally(e, e);
    for (uint32_t i = 0; i < 64; i++)
        post_receive_list(e, 0, NULL, 0);
    for (uint32_t i = 0; i < 64; i++)
        post(e, IBV_WR_SEND_WITH_IMM, .immediate = i, .unsignalled = true);
    inject("none");
    post_receive_list(e, 0, NULL, 0);
    post(e, SEND, .unsignalled = true);
    for (struct ibv_wc wc; (wc = expect_success(e)).wc_flags & IBV_WC_WITH_IMM;)
        printf("%u\n", wc.imm_data);
}

CASE(writes_take_20_ms)
{
    struct endpoint *e = connected();
    struct region region = shared(new_region(PAGE));
    for (int round = 0; parent && round < 2; round++) {
        double start = now();
        perform(e, WRITE, .local = whole(&region), .remote = remote(&region, 0));
        CHECK(now() - start >= 0.02);
    }
}

static void expect_port(enum ibv_event_type type, enum ibv_port_state state)
{
    struct ibv_async_event event;
    AWAIT(readable(default_pd->context->async_fd));
    CHECK_EQ(ibv_get_async_event(default_pd->context, &event), 0);
    CHECK(event.event_type == type && event.element.port_num == PORT);
    CHECK_EQ(port_attributes().state, state);
}

/* The child's port. A connection that outlasts the outage loses nothing. */
CASE(port_goes_down_and_comes_up)
{
    struct endpoint *hasty[] = {connected(IMPATIENT), connected(IMPATIENT)};
    struct endpoint *patient = connected(.timeout = 17);
    struct region region = shared(new_region(PAGE));
    if (!parent)
        inject("port-down"), expect_port(IBV_EVENT_PORT_ERR, IBV_PORT_DOWN);
    barrier();
    if (parent)
        fill(region.bytes, PAGE, 1);
    complete(hasty[parent], IBV_WC_RETRY_EXC_ERR, WRITE, .local = whole(&region), .remote = remote(&region, 0));
    barrier();
    if (parent) {
        perform(patient, WRITE, .local = whole(&region), .remote = remote(&region, 0));
    } else {
        CHECK_BLANK(region.bytes, PAGE);
        inject("port-up=10ms"), expect_port(IBV_EVENT_PORT_ACTIVE, IBV_PORT_ACTIVE);
    }
    barrier();
    CHECK_FILLED(region.bytes, PAGE, 1);
}

/* The child's card. It touches no memory, lets everything be destroyed, and can be opened anew. */
CASE(card_is_killed)
{
    struct endpoint *e = connected(IMPATIENT);
    struct region region = shared(new_region(PAGE));
    if (!parent)
        inject("kill-card");
    barrier();
    if (parent) {
        fill(region.bytes, PAGE, 1);
        complete(e, IBV_WC_RETRY_EXC_ERR, WRITE, .local = whole(&region), .remote = remote(&region, 0));
    }
    barrier();
    if (!parent) {
        CHECK_BLANK(region.bytes, PAGE);
        unsigned heard = 0;
        for (struct ibv_async_event event; readable(default_pd->context->async_fd); ibv_ack_async_event(&event)) {
            CHECK_EQ(ibv_get_async_event(default_pd->context, &event), 0);
            heard |= 1 << event.event_type;
        }
        CHECK_EQ(heard, 1 << IBV_EVENT_DEVICE_FATAL | 1 << IBV_EVENT_QP_FATAL);
        CHECK_REFUSED(ibv_alloc_pd(default_pd->context), EIO);
        free_endpoint(e), free_region(&region), close_domain(default_pd);
        default_pd = open_domain();
    }
    check_connection(connected());
}
