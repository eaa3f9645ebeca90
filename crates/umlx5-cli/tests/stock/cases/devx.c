/* Mailboxes that a program writes itself. Fields go by their bit offsets in mlx5_ifc.h. */
#include "offloads.h"

#include <endian.h>
#include <infiniband/mlx5dv.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

enum { CREATE_MKEY = 0x200, QUERY_MKEY, CREATE_CQ = 0x400, QUERY_CQ = 0x402, CREATE_QP = 0x500 };
enum { DESTROY_QP = 0x501, RST2INIT, INIT2RTR, RTR2RTS, TO_ERROR = 0x507, RTS2SQD, TO_RESET = 0x50a };
enum { QUERY_QP = 0x50b, ALLOC_PD = 0x800, CREATE_RMP = 0x90c, MODIFY_RMP, QUERY_RMP = 0x90f };
enum { BAD_OPCODE = 2, BAD_PARAMETER = 3, BAD_RESOURCE = 5, BAD_STATE = 0x10, BAD_LENGTH = 0x50 };
enum { COMPLETION = 0, LAST_WQE = 0x13, LIMIT = 0x14 };
/* Where the contexts start in their mailboxes. */
enum { MKC = 0x80, CQC = 0x80, QPC = 0xc0, WQ = 0x280 };
/* Where things lie in the user memory. */
enum { CQ_RING = 0, POOL_RING = 1024, SEND_RING = 2048, CQ_DB = 4096, QP_DB = 4160, POOL_DB = 4224 };
#define DATA (2 * PAGE)
#define MEMORY (4 * PAGE)

struct box {
    uint32_t words[76];
};

static struct box with(struct box box, unsigned bit, unsigned width, uint32_t value)
{
    uint32_t shift = 32 - bit % 32 - width, mask = UINT32_MAX >> (32 - width) << shift;
    box.words[bit / 32] = htobe32((be32toh(box.words[bit / 32]) & ~mask) | value << shift);
    return box;
}

static struct box answer;

static uint32_t answered(unsigned bit, unsigned width)
{
    return be32toh(answer.words[bit / 32]) << bit % 32 >> (32 - width);
}

static struct box command(unsigned opcode, uint32_t number)
{
    return with(with((struct box){0}, 0, 16, opcode), 0x48, 24, number);
}

struct object {
    struct mlx5dv_devx_obj *handle;
    uint32_t number;
};

static struct object attempt(struct box box, size_t length)
{
    struct mlx5dv_devx_obj *handle =
        mlx5dv_devx_obj_create(default_pd->context, &box, length, &answer, sizeof answer);
    return (struct object){handle, answered(0x48, 24)};
}

static struct object create(struct box box)
{
    struct object object = attempt(box, sizeof box);
    note("status %#x", answered(0, 8));
    CHECK(object.handle);
    return object;
}

#define CHECK_STATUS(box, status)                                                                  \
    (CHECK_REFUSED(attempt(box, sizeof(box)).handle, EREMOTEIO), CHECK_EQ(answered(0, 8), status))

static int modify(struct object object, struct box box)
{
    return mlx5dv_devx_obj_modify(object.handle, &box, sizeof box, &answer, sizeof answer);
}

static int query(struct object object, struct box box)
{
    return mlx5dv_devx_obj_query(object.handle, &box, 16, &answer, sizeof answer);
}

static uint8_t *memory;
static struct mlx5dv_devx_umem *umem;
static uint32_t pdn, page;
static struct object cq, pool, qp;

static uint32_t number_of(struct ibv_pd *pd)
{
    struct mlx5dv_pd out = {0};
    CHECK(!mlx5dv_init_obj(&(struct mlx5dv_obj){.pd = {pd, &out}}, MLX5DV_OBJ_PD));
    return out.pdn;
}

static struct box cq_box(void)
{
    struct box box = with(command(CREATE_CQ, 0), 0x2c0, 32, umem->umem_id);
    box = with(with(box, CQC + 0x20, 32, umem->umem_id), CQC + 0x1e0, 32, CQ_DB);
    return with(with(box, CQC + 0x63, 5, 4), CQC + 0x68, 24, page);
}

/* Four WQEs of 32 bytes, taken in the order of the ring. */
static struct box pool_box(void)
{
    struct box box = with(with(command(CREATE_RMP, 0), 0x108, 4, 1), WQ, 4, 1);
    box = with(with(box, WQ + 0x48, 24, pdn), WQ + 0xa0, 32, POOL_DB);
    box = with(with(box, WQ + 0x10c, 4, 5), WQ + 0x11b, 5, 2);
    box = with(with(box, WQ + 0x140, 32, umem->umem_id), WQ + 0x160, 32, umem->umem_id);
    return with(box, WQ + 0x1a0, 32, POOL_RING);
}

static struct box qp_box(void)
{
    struct box box = with(with(command(CREATE_QP, 0), 0x840, 32, umem->umem_id), 0x820, 32, SEND_RING);
    box = with(with(box, QPC + 0x28, 24, pdn), QPC + 0x68, 24, page);
    box = with(with(box, QPC + 0x3e8, 24, cq.number), QPC + 0x4e8, 24, cq.number);
    box = with(with(box, QPC + 0x565, 3, 1), QPC + 0x568, 24, pool.number);
    box = with(with(box, QPC + 0x720, 32, umem->umem_id), QPC + 0x520, 32, QP_DB);
    return with(box, QPC + 0x51, 4, 3);
}

/* Opens the last two pages for writing, from I/O address zero. */
static struct box key_box(void)
{
    struct box box = with(with(command(CREATE_MKEY, 0), 0x320, 32, umem->umem_id), 0x360, 32, DATA);
    box = with(with(box, MKC + 0x11, 5, 0xf), MKC + 0x16, 2, 1);
    return with(with(with(box, MKC + 0x20, 24, 0xffffff), MKC + 0x68, 24, pdn), MKC + 0xe0, 32, DATA);
}

static void make_queues(void)
{
    memory = map_pages(MEMORY, PROT_READ | PROT_WRITE);
    CHECK(umem = mlx5dv_devx_umem_reg(default_pd->context, memory, MEMORY, IBV_ACCESS_LOCAL_WRITE));
    pdn = number_of(default_pd);
    page = mlx5dv_devx_alloc_uar(default_pd->context, MLX5DV_UAR_ALLOC_TYPE_NC)->page_id;
    memset(memory + CQ_RING, 0xff, 16 * 64);
    cq = create(cq_box()), pool = create(pool_box()), qp = create(qp_box());
}

/* Connects the queue pair to that of verbs in `e`. */
static void connect_to(struct endpoint *e)
{
    struct box path = with(with(command(0, qp.number), QPC + 0x1e8, 8, PORT), QPC + 0x491, 1, 1);
    path = with(with(path, QPC + 0xf0, 16, e->address.lid), QPC + 0xa8, 24, e->address.qpn);
    path = with(with(with(path, QPC + 0x40, 3, 3), QPC + 0x43, 5, 30), QPC + 0x4a8, 24, e->address.psn);
    for (unsigned opcode = RST2INIT; opcode <= RTR2RTS; opcode++)
        CHECK_EQ(modify(qp, with(path, 0, 16, opcode)), 0);
    e->peer = (struct address){.lid = e->address.lid, .qpn = qp.number};
    bring_up_to(e, IBV_QPS_RTS);
}

static void set_record(size_t offset, uint32_t value)
{
    atomic_store((atomic_uint *)(memory + offset), htobe32(value));
}

SOLO_CASE(devx_queues_receive_and_raise_events)
{
    make_queues();
    struct object key = create(key_box());
    struct endpoint *e = new_endpoint();
    connect_to(e);
    struct mlx5dv_devx_event_channel *channel = mlx5dv_devx_create_event_channel(default_pd->context, 0);
    int counter = eventfd(0, 0);
    CHECK(!mlx5dv_devx_subscribe_devx_event(channel, cq.handle, 2, (uint16_t[]){COMPLETION}, 7));
    CHECK(!mlx5dv_devx_subscribe_devx_event_fd(channel, counter, pool.handle, LIMIT));
    CHECK_EQ(mlx5dv_devx_subscribe_devx_event(channel, cq.handle, 2, (uint16_t[]){0xb}, 0), EINVAL);
    CHECK_EQ(mlx5dv_devx_subscribe_devx_event_fd(channel, channel->fd, cq.handle, 0), EINVAL);

    for (size_t slot = 0; slot < 4; slot++)
        mlx5dv_set_data_seg((void *)(memory + POOL_RING + 32 * slot + 16), 100, key.number << 8, 100 * slot);
    set_record(POOL_DB, 4);
    struct box limit = with(with(command(MODIFY_RMP, pool.number), 0x40, 4, 1), 0x108, 4, 1);
    CHECK_EQ(modify(pool, with(with(limit, 0xbf, 1, 1), WQ + 0x30, 16, 2)), 0);
    CHECK(!query(pool, command(QUERY_RMP, pool.number)) && answered(WQ + 0x30, 16) == 2);

    struct region source = new_region(100);
    for (unsigned round = 0; round < 3; round++) {
        note("round %u", round);
        CHECK(!readable(counter));
        /* Armed before the completion, not at all, and after it. The first writes only zeros. */
        if (round == 0)
            set_record(CQ_DB + 4, 0);
        fill(source.bytes, 100, round);
        perform(e, SEND, .local = whole(&source));
        CHECK_FILLED(memory + DATA + 100 * round, 100, round);
        struct mlx5_cqe64 *cqe = (struct mlx5_cqe64 *)(memory + CQ_RING) + round;
        CHECK(cqe->op_own == MLX5_CQE_RESP_SEND << 4 && be16toh(cqe->wqe_counter) == round);
        if (round != 0)
            linger(), CHECK(!readable(channel->fd));
        if (round == 1)
            continue;
        if (round == 2)
            set_record(CQ_DB + 4, 1 << 28);
        uint32_t event[64];
        CHECK_EQ(mlx5dv_devx_get_event(channel, (void *)event, sizeof event), 8 + 64);
        CHECK(event[0] == 7 && be32toh(event[2 + 14]) == cq.number);
    }
    AWAIT(readable(counter));
    CHECK(!query(cq, command(QUERY_CQ, cq.number)) && answered(CQC + 0x168, 24) == 3);
    CHECK(!query(key, command(QUERY_MKEY, key.number)) && answered(MKC + 0xe0, 32) == DATA);
}

SOLO_CASE(devx_events_wait_for_a_slow_reader)
{
    enum { EVENTS = 2000 };
    make_queues();
    struct mlx5dv_devx_event_channel *channel = mlx5dv_devx_create_event_channel(
        default_pd->context, MLX5DV_DEVX_CREATE_EVENT_CHANNEL_FLAGS_OMIT_EV_DATA);
    for (uint64_t cookie = 0; cookie < EVENTS; cookie++)
        CHECK(!mlx5dv_devx_subscribe_devx_event(channel, qp.handle, 2, (uint16_t[]){LAST_WQE}, cookie));
    connect_to(new_endpoint());
    CHECK_EQ(modify(qp, command(TO_ERROR, qp.number)), 0);
    for (uint64_t cookie = 0, event[8]; cookie < EVENTS; cookie++)
        CHECK(mlx5dv_devx_get_event(channel, (void *)event, sizeof event) == 8 && event[0] == cookie);
}

SOLO_CASE(devx_refuses_bad_mailboxes)
{
    make_queues();
    CHECK_STATUS(command(0x7777, 0), BAD_OPCODE);
    CHECK_REFUSED(attempt(cq_box(), 64).handle, EREMOTEIO);
    CHECK_EQ(answered(0, 8), BAD_LENGTH);
    CHECK_REFUSED(attempt(cq_box(), 8).handle, EINVAL);
    CHECK_REFUSED(attempt(command(DESTROY_QP, qp.number), 16).handle, EINVAL);
    /* Too large for the memory, past its end, and askew. */
    CHECK_STATUS(with(cq_box(), CQC + 0x63, 5, 9), BAD_PARAMETER);
    CHECK_STATUS(with(cq_box(), CQC + 0x1e0, 32, MEMORY), BAD_PARAMETER);
    CHECK_STATUS(with(qp_box(), 0x800, 32, UINT32_MAX), BAD_PARAMETER);
    CHECK_STATUS(with(pool_box(), WQ + 0x1a0, 32, 8), BAD_PARAMETER);
    CHECK_STATUS(with(key_box(), MKC + 0xe0, 32, DATA + 1), BAD_PARAMETER);
    /* The kernel's own: physical keys, paged keys, fast registration and its two queue pairs. */
    CHECK_STATUS(with(key_box(), MKC + 0x16, 2, 0), BAD_PARAMETER);
    CHECK_STATUS(with(key_box(), 0x60, 1, 1), BAD_PARAMETER);
    CHECK_STATUS(with(qp_box(), QPC + 0x394, 1, 1), BAD_PARAMETER);
    CHECK_STATUS(with(qp_box(), QPC + 0x8, 8, 0xc), BAD_PARAMETER);
    CHECK_STATUS(with(qp_box(), QPC + 0x8, 8, 0x8), BAD_PARAMETER);
    CHECK_EQ(modify(qp, command(RTS2SQD, qp.number)), EINVAL);
    CHECK_REFUSED(attempt(with(cq_box(), 0x20, 16, 1), sizeof(struct box)).handle, EINVAL);
    struct box init = with(command(RST2INIT, qp.number), QPC + 0x1e8, 8, PORT);
    CHECK_EQ(modify(qp, with(init, QPC + 0x28, 24, pdn + 1)), EREMOTEIO);

    uint32_t read_only = mlx5dv_devx_umem_reg(default_pd->context, memory, MEMORY, 0)->umem_id;
    CHECK_STATUS(with(cq_box(), 0x2c0, 32, read_only), BAD_PARAMETER);
    CHECK_STATUS(with(key_box(), 0x320, 32, read_only), BAD_PARAMETER);
    CHECK_REFUSED(mlx5dv_devx_umem_reg(default_pd->context, (void *)PAGE, PAGE, 0), EFAULT);

    CHECK(modify(qp, command(RTR2RTS, qp.number)) == EREMOTEIO && answered(0, 8) == BAD_STATE);
    CHECK(!query(qp, command(QUERY_QP, qp.number)) && answered(QPC, 4) == 0);
    /* No refused mailbox has kept a hold on anything. */
    CHECK_EQ(mlx5dv_devx_obj_destroy(cq.handle), EBUSY);
    CHECK_EQ(mlx5dv_devx_umem_dereg(umem), EBUSY);
    CHECK_EQ(ibv_dealloc_pd(default_pd), EBUSY);
    CHECK(!mlx5dv_devx_obj_destroy(qp.handle) && !mlx5dv_devx_obj_destroy(pool.handle));
    CHECK(!mlx5dv_devx_obj_destroy(cq.handle) && !mlx5dv_devx_umem_dereg(umem));
    CHECK(!ibv_dealloc_pd(default_pd));
}

SOLO_CASE(devx_names_only_its_own_objects)
{
    make_queues();
    /* The driver's own domain, CQ and page were made first. */
    CHECK_STATUS(with(key_box(), MKC + 0x68, 24, pdn - 1), BAD_RESOURCE);
    CHECK_STATUS(with(qp_box(), QPC + 0x3e8, 24, cq.number - 1), BAD_RESOURCE);
    CHECK_STATUS(with(cq_box(), CQC + 0x68, 24, page - 1), BAD_RESOURCE);
    CHECK_STATUS(with(cq_box(), 0x2c0, 32, umem->umem_id + 1), BAD_RESOURCE);
    create(with(key_box(), MKC + 0x68, 24, create(command(ALLOC_PD, 0)).number));

    struct endpoint *own = new_endpoint(), *foreign = new_endpoint(.pd = open_domain());
    connect_locally(own, foreign);
    struct ibv_srq *shared = ibv_create_srq(foreign->qp->pd, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}});
    CHECK_STATUS(with(qp_box(), QPC + 0x568, 24, shared->handle), BAD_RESOURCE);
    for (struct endpoint **e = (struct endpoint *[]){own, foreign, NULL}; *e; e++) {
        struct box box = command(TO_ERROR, (*e)->qp->qp_num);
        CHECK_EQ(modify(qp, box), EINVAL);
        CHECK_EQ(state_of(*e), IBV_QPS_RTS);
    }
    CHECK_EQ(query(cq, command(QUERY_QP, cq.number)), EINVAL);
    struct box box = command(QUERY_QP, own->qp->qp_num);
    CHECK(!mlx5dv_devx_qp_query(own->qp, &box, 16, &answer, sizeof answer) && answered(QPC, 4) == 3);
    CHECK_EQ(mlx5dv_devx_qp_query(foreign->qp, &box, 16, &answer, sizeof answer), EINVAL);
}

SOLO_CASE(devx_survives_the_unmapping_of_its_queues)
{
    make_queues();
    struct endpoint *e = new_endpoint(IMPATIENT);
    connect_to(e);
    CHECK(!munmap(memory, MEMORY));
    complete(e, IBV_WC_RETRY_EXC_ERR, SEND);
    CHECK(modify(qp, command(RST2INIT, qp.number)) == EREMOTEIO && answered(0, 8) == BAD_RESOURCE);
    CHECK_STATUS(cq_box(), BAD_RESOURCE);
    CHECK(!mlx5dv_devx_obj_destroy(qp.handle) && !mlx5dv_devx_obj_destroy(cq.handle));
}

SOLO_CASE(devx_key_of_fixed_pieces)
{
    enum { KSM = 3, TABLE = 0x880 };
    struct region region = region_over(default_pd, map_pages(2 * PAGE, PROT_READ | PROT_WRITE), 2 * PAGE, FULL_ACCESS);
    /* Two pages, the other way round, from I/O address 100. */
    struct box box = with(with(command(CREATE_MKEY, 0), MKC + 0x11, 5, 0xf), MKC + 0x16, 2, KSM);
    box = with(with(box, MKC + 0x20, 24, 0xffffff), MKC + 0x68, 24, number_of(default_pd));
    box = with(with(box, MKC + 0xa0, 32, 100), MKC + 0xe0, 32, 2 * PAGE - 100);
    box = with(with(with(box, MKC + 0x1a0, 32, 2), 0x300, 32, 2), MKC + 0x1db, 5, 12);
    for (size_t i = 0; i < 2; i++)
        mlx5dv_set_data_seg((void *)&box.words[TABLE / 32 + 4 * i], 0, region.mr->lkey,
                            (uintptr_t)region.bytes + (1 - i) * PAGE);
    struct ibv_sge through = {100 + PAGE - 10, 0, create(box).number << 8};

    struct endpoint *e = new_endpoint();
    connect_locally(e, new_endpoint());
    struct region source = new_region(30);
    fill(source.bytes, 30, 1);
    perform(e, WRITE, .local = whole(&source), .remote = through);
    CHECK_SAME(region.bytes + 2 * PAGE - 10, source.bytes, 10);
    CHECK_SAME(region.bytes, source.bytes + 10, 20);
    through.addr = 99;
    complete(e, IBV_WC_REM_ACCESS_ERR, WRITE, .local = whole(&source), .remote = through);
}

SOLO_CASE(devx_target_counts_wrong_keys_and_drains)
{
    enum { CREATE_DCT = 0x710, DRAIN_DCT = 0x712, QUERY_DCT, ARM_DCT, DCTC = 0x80 };
    enum { DRAINED = 0x1c, KEY_VIOLATION };
    make_queues();
    struct box box = with(with(command(CREATE_DCT, 0), DCTC + 0x48, 24, cq.number), DCTC + 0x6d, 1, 1);
    box = with(with(box, DCTC + 0xa8, 24, pool.number), DCTC + 0xc8, 24, pdn);
    box = with(with(with(box, DCTC + 0x120, 32, 77), DCTC + 0x145, 3, 3), DCTC + 0x148, 8, PORT);
    CHECK_STATUS(with(box, DCTC + 0xa8, 24, pool.number + 1), BAD_RESOURCE);
    CHECK_STATUS(with(box, DCTC + 0x148, 8, 2), BAD_RESOURCE);
    struct object target = create(box);
    struct mlx5dv_devx_event_channel *channel = mlx5dv_devx_create_event_channel(default_pd->context, 0);
    CHECK(!mlx5dv_devx_subscribe_devx_event(channel, target.handle, 4, (uint16_t[]){DRAINED, KEY_VIOLATION}, 0));
    CHECK_EQ(modify(target, command(ARM_DCT, target.number)), 0);

    struct region source = new_region(100);
    fill(source.bytes, 100, 1);
    struct ibv_sge place = {0, 0, create(key_box()).number << 8};
    struct { uint64_t key; enum ibv_wc_status status; uint8_t event; } steps[] = {
        {78, IBV_WC_REM_ACCESS_ERR, KEY_VIOLATION},
        {79, IBV_WC_REM_ACCESS_ERR, 0},
        {77, IBV_WC_SUCCESS, 0},
        {77, IBV_WC_RETRY_EXC_ERR, DRAINED},
    };
    for (size_t i = 0; i < COUNT(steps); i++) {
        struct endpoint *e = new_initiator(IMPATIENT);
        struct destination to = way_to(e->address);
        to.qpn = target.number, to.key = steps[i].key;
        if (steps[i].event == DRAINED)
            CHECK_EQ(modify(target, command(DRAIN_DCT, target.number)), 0);
        complete(e, steps[i].status, WRITE, .local = whole(&source), .remote = place, .to = to);
        uint8_t event[128] __attribute__((aligned(8)));
        CHECK(steps[i].event ? mlx5dv_devx_get_event(channel, (void *)event, sizeof event) > 0 && event[9] == steps[i].event
                             : !readable(channel->fd));
    }
    CHECK_FILLED(memory + DATA, 100, 1);
    CHECK(!query(target, command(QUERY_DCT, target.number)) && answered(DCTC + 0x180, 32) == 2);
    CHECK(!mlx5dv_devx_obj_destroy(qp.handle) && mlx5dv_devx_obj_destroy(pool.handle) == EBUSY);
    CHECK(!mlx5dv_devx_obj_destroy(target.handle) && !mlx5dv_devx_obj_destroy(pool.handle));
}
