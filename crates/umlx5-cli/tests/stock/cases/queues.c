/* Queues under long use, in numbers, from threads, in loopback, and driven without libmlx5. */
#include "verbs.h"

#include <infiniband/mlx5dv.h>
#include <pthread.h>

/* The card's queue counters are 16 bits wide. */
CASE(counters_wrap)
{
    enum { MESSAGES = 70000, DEPTH = 256 };
    struct endpoint *e = connected(.depth = DEPTH);
    struct region region = new_region(DEPTH * sizeof(uint64_t));
    uint64_t *slots = (uint64_t *)region.bytes;
    for (uint64_t posted = 0, done = 0; done < MESSAGES; done++) {
        for (; posted < MESSAGES && posted - done < DEPTH; posted++) {
            struct ibv_sge slot = local(&region, posted % DEPTH * sizeof *slots, sizeof *slots);
            if (parent) {
                slots[posted % DEPTH] = posted;
                post(e, SEND, .local = slot, .id = posted);
            } else {
                post_receive(e, posted, slot);
            }
        }
        CHECK_EQ(expect_success(e).wr_id, done);
        CHECK_EQ(slots[done % DEPTH], done);
    }
}

/* All share one CQ, and both sides send at once. */
CASE(many_queue_pairs)
{
    enum { PAIRS = 300, LENGTH = 5000 };
    struct ibv_cq *cq = ibv_create_cq(default_pd->context, 2 * PAIRS, NULL, NULL, 0);
    CHECK(cq);
    struct region out = new_region(PAIRS * LENGTH), in = new_region(PAIRS * LENGTH);
    struct endpoint *e[PAIRS];
    fill(out.bytes, out.length, parent);
    for (int i = 0; i < PAIRS; i++) {
        e[i] = connected(.cq = cq, .depth = 2);
        post_receive(e[i], i, local(&in, i * LENGTH, LENGTH));
    }
    for (int i = 0; i < PAIRS; i++)
        post(e[i], SEND, .local = local(&out, i * LENGTH, LENGTH), .id = i);
    for (int i = 0; i < 2 * PAIRS; i++) {
        struct ibv_wc wc = expect_success(e[0]);
        CHECK_EQ(wc.qp_num, e[wc.wr_id]->qp->qp_num);
    }
    CHECK_FILLED(in.bytes, in.length, !parent);
    barrier();
    for (int i = 0; i < PAIRS; i++)
        free_endpoint(e[i]);
    CHECK_EQ(ibv_destroy_cq(cq), 0);
}

#define THREADS 4
#define ROUNDS 100

struct worker {
    pthread_t thread;
    struct endpoint *e;
    struct region region;
    uint64_t random;
};

static void run_workers(struct worker *workers, void *(*work)(void *))
{
    for (int i = 0; i < THREADS; i++) {
        workers[i].random = test_seed() + i;
        CHECK_EQ(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++)
        CHECK_EQ(pthread_join(workers[i].thread, NULL), 0);
}

static void *write_and_read_back(void *argument)
{
    struct worker *w = argument;
    for (int round = 0; round < ROUNDS; round++) {
        size_t length = random_length(&w->random, 17);
        struct region out = new_region(length), back = new_region(length);
        fill(out.bytes, length, w->random);
        post(w->e, WRITE, .local = whole(&out), .remote = remote(&w->region, 0));
        post(w->e, READ, .local = whole(&back), .remote = remote(&w->region, 0));
        expect_success(w->e);
        expect_success(w->e);
        CHECK_FILLED(back.bytes, length, w->random);
        free_region(&out);
        free_region(&back);
    }
    return NULL;
}

/* Both sides run the workers, which also register and deregister as they go. */
CASE(threads_with_a_queue_pair_each)
{
    struct worker workers[THREADS];
    for (int i = 0; i < THREADS; i++) {
        workers[i].e = connected();
        workers[i].region = shared(new_region(128 * KIB));
    }
    run_workers(workers, write_and_read_back);
}

static void *write_in_pieces(void *argument)
{
    struct worker *w = argument;
    /* The completion may be another thread's, but there is one for each request. */
    for (size_t at = 0; at < w->region.length; at += KIB)
        perform(w->e, WRITE, .local = local(&w->region, at, KIB), .remote = remote(&w->region, at));
    return NULL;
}

CASE(threads_sharing_a_queue_pair)
{
    struct endpoint *e = connected();
    struct worker workers[THREADS];
    for (int i = 0; i < THREADS; i++) {
        workers[i].e = e;
        workers[i].region = shared(new_region(ROUNDS * KIB));
        if (parent)
            fill(workers[i].region.bytes, ROUNDS * KIB, i);
    }
    if (parent)
        run_workers(workers, write_in_pieces);
    barrier();
    for (int i = 0; i < THREADS; i++)
        CHECK_FILLED(workers[i].region.bytes, ROUNDS * KIB, i);
}

static void loop_back(struct endpoint *a, struct endpoint *b)
{
    const size_t most = 9 * MIB;
    connect_locally(a, b);
    struct region near = region_over(a->options.pd, malloc(most), most, FULL_ACCESS);
    struct region far = region_over(b->options.pd, malloc(most), most, FULL_ACCESS);
    for (size_t length = 9; length <= most; length *= 32) {
        note("%zu bytes", length);
        struct ibv_sge piece = local(&near, 0, length);
        fill(near.bytes, length, 1);
        perform(a, WRITE, .local = piece, .remote = exposed(&far, 0));
        CHECK_FILLED(far.bytes, length, 1);

        fill(far.bytes, length, 2);
        perform(a, READ, .local = piece, .remote = exposed(&far, 0));
        CHECK_FILLED(near.bytes, length, 2);

        fill(near.bytes, length, 3);
        post_receive(b, 0, whole(&far));
        perform(a, SEND, .local = piece);
        expect_success(b);
        CHECK_FILLED(far.bytes, length, 3);
    }
    free_region(&near);
    free_region(&far);
}

SOLO_CASE(loopback_to_the_same_queue_pair)
{
    struct endpoint *e = new_endpoint();
    loop_back(e, e);
}

SOLO_CASE(loopback_in_one_context)
{
    loop_back(new_endpoint(), new_endpoint());
}

SOLO_CASE(loopback_between_contexts)
{
    /* Later rounds show that closing one context leaves the other whole. */
    for (int round = 0; round < 2; round++) {
        struct ibv_pd *other = open_domain();
        struct endpoint *a = new_endpoint(), *b = new_endpoint(.pd = other);
        loop_back(a, b);
        free_endpoint(a);
        free_endpoint(b);
        close_domain(other);
    }
}

static void ring_write(struct mlx5dv_qp *qp, uint32_t qpn, uint16_t index, struct ibv_sge from,
                       struct ibv_sge to)
{
    struct {
        struct mlx5_wqe_ctrl_seg control;
        struct mlx5_wqe_raddr_seg remote;
        struct mlx5_wqe_data_seg data;
    } wqe = {.remote = {.raddr = htobe64(to.addr), .rkey = htobe32(to.lkey)}};
    mlx5dv_set_ctrl_seg(&wqe.control, index, MLX5_OPCODE_RDMA_WRITE, 0, qpn,
                        MLX5_WQE_CTRL_CQ_UPDATE, sizeof wqe / 16, 0, 0);
    mlx5dv_set_data_seg(&wqe.data, from.length, from.lkey, from.addr);
    memcpy((uint8_t *)qp->sq.buf + index % qp->sq.wqe_cnt * qp->sq.stride, &wqe, sizeof wqe);

    uint64_t doorbell;
    memcpy(&doorbell, &wqe, sizeof doorbell);
    __atomic_store_n(&qp->dbrec[MLX5_SND_DBR], htobe32(index + 1), __ATOMIC_RELEASE);
    __atomic_store_n((uint64_t *)qp->bf.reg, doorbell, __ATOMIC_RELEASE);
}

static bool is_ours(const struct mlx5_cqe64 *cqe, unsigned lap)
{
    uint8_t op_own = __atomic_load_n(&cqe->op_own, __ATOMIC_ACQUIRE);
    return op_own >> 4 != MLX5_CQE_INVALID && (op_own & MLX5_CQE_OWNER_MASK) == lap % 2;
}

/* As UCX does: no library call tells the card that there is work. */
CASE(program_rings_its_own_doorbell)
{
    enum { WRITES = 100, CONSUMER_INDEX = 0 };
    struct endpoint *e = connected(.depth = 4);
    struct region region = shared(new_region(WRITES * KIB));
    struct mlx5dv_qp qp = {0};
    struct mlx5dv_cq cq = {0};
    struct mlx5dv_obj objects = {.qp = {e->qp, &qp}, .cq = {e->cq, &cq}};
    CHECK_EQ(mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ), 0);
    CHECK_EQ(cq.cqe_size, sizeof(struct mlx5_cqe64));
    if (parent)
        fill(region.bytes, region.length, 1);

    for (unsigned i = 0; parent && i < WRITES; i++) {
        note("write %u", i);
        /* Some doorbells must wake a card that has gone idle. */
        if (i % 40 == 0)
            linger();
        ring_write(&qp, e->qp->qp_num, i, local(&region, i * KIB, KIB), remote(&region, i * KIB));
        struct mlx5_cqe64 *cqe = (struct mlx5_cqe64 *)cq.buf + i % cq.cqe_cnt;
        AWAIT(is_ours(cqe, i / cq.cqe_cnt));
        CHECK_EQ(mlx5dv_get_cqe_opcode(cqe), MLX5_CQE_REQ);
        CHECK_EQ(be16toh(cqe->wqe_counter), i);
        CHECK_EQ(be32toh(cqe->sop_drop_qpn), MLX5_OPCODE_RDMA_WRITE << 24 | e->qp->qp_num);
        __atomic_store_n(&cq.dbrec[CONSUMER_INDEX], htobe32(i + 1), __ATOMIC_RELEASE);
    }
    barrier();
    CHECK_FILLED(region.bytes, region.length, 1);
}
