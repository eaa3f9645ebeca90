/* Creating and destroying objects: bad ranges, the card's limits, and objects still in use. */
#include "verbs.h"

#include <sys/mman.h>
#include <unistd.h>

#define WRITABLE (PROT_READ | PROT_WRITE)

static struct ibv_mr *try_register(void *address, size_t length, unsigned access)
{
    return ibv_reg_mr(default_pd, address, length, access);
}

SOLO_CASE(registering_unmapped_memory)
{
    uint8_t *pages = map_pages(3 * PAGE, WRITABLE);
    CHECK(!munmap(pages + PAGE, PAGE));
    CHECK_REFUSED(try_register(pages + PAGE, PAGE, 0), EFAULT);
    CHECK_REFUSED(try_register(pages, PAGE + 1, FULL_ACCESS), EFAULT);
    CHECK_REFUSED(try_register(pages, 3 * PAGE, FULL_ACCESS), EFAULT);
    CHECK_REFUSED(try_register(NULL, PAGE, FULL_ACCESS), EFAULT);
    CHECK_REFUSED(try_register(map_pages(PAGE, PROT_NONE), PAGE, FULL_ACCESS), EFAULT);
    CHECK(try_register(pages, PAGE, FULL_ACCESS));
}

SOLO_CASE(registering_past_the_end_of_a_file)
{
    int file = memfd_create("short", 0);
    CHECK(file >= 0 && !ftruncate(file, PAGE));
    void *pages = mmap(NULL, 2 * PAGE, WRITABLE, MAP_SHARED, file, 0);
    CHECK(pages != MAP_FAILED);
    CHECK_REFUSED(try_register(pages, 2 * PAGE, FULL_ACCESS), EFAULT);
    CHECK(try_register(pages, PAGE, FULL_ACCESS));
}

CASE(registering_read_only_memory)
{
    struct endpoint *e = connected();
    uint8_t *pages = map_pages(2 * PAGE, WRITABLE);
    if (!parent) {
        fill(pages, 2 * PAGE, 1);
        CHECK(!mprotect(pages + PAGE, PAGE, PROT_READ));
        CHECK_REFUSED(try_register(pages + PAGE, PAGE, IBV_ACCESS_LOCAL_WRITE), EFAULT);
        CHECK_REFUSED(try_register(pages, 2 * PAGE, FULL_ACCESS), EFAULT);
    }
    unsigned access = parent ? IBV_ACCESS_LOCAL_WRITE : IBV_ACCESS_REMOTE_READ;
    struct region region = shared(region_over(default_pd, pages, 2 * PAGE, access));
    move_piece(e, READ, whole(&region), remote(&region, 0));
    CHECK_FILLED(pages, 2 * PAGE, 1);
}

SOLO_CASE(registering_an_impossible_range)
{
    uint8_t *page = map_pages(PAGE, WRITABLE);
    CHECK_REFUSED(try_register(page, 0, FULL_ACCESS), EINVAL);
    CHECK_REFUSED(try_register(page, SIZE_MAX, FULL_ACCESS), EINVAL);
    CHECK_REFUSED(try_register((void *)-PAGE, 2 * PAGE, FULL_ACCESS), EINVAL);
    /* This one overflows only when rounded up to a page. */
    CHECK_REFUSED(try_register((void *)-PAGE, 1, FULL_ACCESS), EINVAL);
    CHECK_REFUSED(ibv_reg_mr_iova(default_pd, page, PAGE, 0x10001, FULL_ACCESS), EINVAL);
}

SOLO_CASE(registering_with_bad_flags)
{
    uint8_t *page = map_pages(PAGE, WRITABLE);
    CHECK_REFUSED(try_register(page, PAGE, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    CHECK_REFUSED(try_register(page, PAGE, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
    CHECK_REFUSED(try_register(page, PAGE, FULL_ACCESS | 1 << 18), EINVAL);
    /* Flags in the optional range are never refused. */
    CHECK(try_register(page, PAGE, FULL_ACCESS | IBV_ACCESS_RELAXED_ORDERING | 1 << 28));
}

/* The sizes span the key cache's buckets. Only each region's last bytes are touched. */
CASE(regions_of_every_size)
{
    const size_t most = 512 * MIB, tail = 100;
    struct endpoint *e = connected();
    uint8_t *pages = map_pages(most + PAGE, WRITABLE);
    for (size_t length = 128; length <= most; length *= 2) {
        note("%zu bytes", length);
        struct region region = shared(region_over(default_pd, pages + 7, length, FULL_ACCESS));
        size_t at = length - tail;
        if (parent)
            fill(region.bytes + at, tail, length % 251);
        move_piece(e, WRITE, local(&region, at, tail), remote(&region, at));
        CHECK_FILLED(region.bytes + at, tail, length % 251);
        CHECK_EQ(ibv_dereg_mr(region.mr), 0);
    }
}

/* More than the key cache starts with. */
CASE(many_regions)
{
    enum { REGIONS = 3000, LENGTH = 80 };
    static struct ibv_mr *mrs[REGIONS];
    static uint32_t keys[REGIONS];
    struct endpoint *e = connected();
    struct region all = shared(new_region(REGIONS * LENGTH));
    for (int i = 0; i < REGIONS; i++) {
        mrs[i] = region_over(default_pd, all.bytes + i * LENGTH, LENGTH, FULL_ACCESS).mr;
        keys[i] = mrs[i]->rkey;
    }
    swap(&keys);
    if (parent)
        fill(all.bytes, all.length, 1);
    for (int i = 0; parent && i < REGIONS; i++) {
        bool signalled = (i + 1) % 100 == 0;
        post(e, WRITE, .local = {(uintptr_t)mrs[i]->addr, LENGTH, mrs[i]->lkey},
             .remote = {all.peer.addr + i * LENGTH, 0, keys[i]}, .unsignalled = !signalled);
        if (signalled)
            expect_success(e);
    }
    barrier();
    CHECK_FILLED(all.bytes, all.length, 1);
    for (int i = 0; i < REGIONS; i++)
        CHECK_EQ(ibv_dereg_mr(mrs[i]), 0);
}

SOLO_CASE(completion_queue_limits)
{
    struct ibv_context *context = default_pd->context;
    CHECK_REFUSED(ibv_create_cq(context, 0, NULL, NULL, 0), EINVAL);
    CHECK_REFUSED(ibv_create_cq(context, device_attributes().max_cqe + 1, NULL, NULL, 0), EINVAL);
    CHECK_REFUSED(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors), EINVAL);
    CHECK(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors - 1));
}

static struct ibv_qp *try_queue_pair(struct ibv_qp_cap cap)
{
    struct ibv_cq *cq = ibv_create_cq(default_pd->context, 1, NULL, NULL, 0);
    CHECK(cq);
    struct ibv_qp_init_attr attr = {
        .qp_type = IBV_QPT_RC,
        .send_cq = cq,
        .recv_cq = cq,
        .cap = cap,
    };
    return ibv_create_qp(default_pd, &attr);
}

#define CAP(...) ((struct ibv_qp_cap){.max_send_wr = 1, .max_recv_wr = 1, __VA_ARGS__})

SOLO_CASE(queue_pair_limits)
{
    struct ibv_device_attr device = device_attributes();
    CHECK_REFUSED(try_queue_pair(CAP(.max_send_wr = device.max_qp_wr + 1)), EINVAL);
    CHECK_REFUSED(try_queue_pair(CAP(.max_recv_wr = device.max_qp_wr + 1)), EINVAL);
    /* An entry has room for somewhat more than the advertised number of pieces. */
    CHECK_REFUSED(try_queue_pair(CAP(.max_send_sge = 4 * device.max_sge)), EINVAL);
    CHECK_REFUSED(try_queue_pair(CAP(.max_recv_sge = 4 * device.max_sge)), EINVAL);
    CHECK_REFUSED(try_queue_pair(CAP(.max_inline_data = 4096)), EINVAL);
    CHECK(try_queue_pair(CAP(.max_recv_wr = device.max_qp_wr)));
    CHECK(try_queue_pair(CAP(.max_send_sge = device.max_sge, .max_recv_sge = device.max_sge)));
}

SOLO_CASE(port_limits)
{
    struct ibv_port_attr attr;
    CHECK_EQ(ibv_query_port(default_pd->context, 0, &attr), EINVAL);
    CHECK_EQ(ibv_query_port(default_pd->context, device_attributes().phys_port_cnt + 1, &attr),
             EINVAL);
}

CASE(message_longer_than_the_port_allows)
{
    enum { PIECES = 16 };
    struct endpoint *e = connected(.max_sge = PIECES);
    size_t length = port_attributes().max_msg_sz / PIECES + 1;
    struct region source = region_over(default_pd, map_pages(length, WRITABLE), length, 0);
    struct region target = shared(new_region(PAGE));
    struct ibv_sge list[PIECES];
    for (int i = 0; i < PIECES; i++)
        list[i] = whole(&source);
    if (parent)
        complete(e, IBV_WC_LOC_LEN_ERR, WRITE, .list = list, .count = PIECES,
                 .remote = remote(&target, 0));
    barrier();
    CHECK_BLANK(target.bytes, target.length);
}

SOLO_CASE(domain_in_use)
{
    struct ibv_pd *pd = ibv_alloc_pd(default_pd->context);
    CHECK(pd);
    struct region region = region_over(pd, malloc(KIB), KIB, FULL_ACCESS);
    CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
    struct endpoint *e = new_endpoint(.pd = pd);
    free_region(&region);
    CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
    free_endpoint(e);
    CHECK_EQ(ibv_dealloc_pd(pd), 0);
}

CASE(completion_queue_in_use)
{
    struct endpoint *e = connected();
    CHECK_EQ(ibv_destroy_cq(e->cq), EBUSY);
    check_connection(e);
    free_endpoint(e);
}

/* Closing the device releases whatever the program left on it. */
CASE(closing_with_live_objects)
{
    struct ibv_pd *pd = open_domain();
    struct endpoint *e = connected(.pd = pd, IMPATIENT);
    struct region region = shared(region_over(pd, malloc(KIB), KIB, FULL_ACCESS));
    blank(region.bytes, KIB);
    move_piece(e, WRITE, whole(&region), remote(&region, 0));
    if (!parent)
        CHECK_EQ(ibv_close_device(pd->context), 0);
    barrier();
    if (parent) {
        fill(region.bytes, KIB, 1);
        complete(e, IBV_WC_RETRY_EXC_ERR, WRITE, .local = whole(&region),
                 .remote = remote(&region, 0));
    }
    barrier();
    if (!parent)
        CHECK_BLANK(region.bytes, KIB);
    check_connection(connected());
}
