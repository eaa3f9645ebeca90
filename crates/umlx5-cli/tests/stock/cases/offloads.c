/* The request that copies memory, raw requests, and data inside completions. */
#include "offloads.h"

static void post_copy(struct endpoint *e, struct ibv_sge to, struct ibv_sge from)
{
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
    ibv_wr_start(qp);
    qp->wr_flags = IBV_SEND_SIGNALED;
    mlx5dv_wr_memcpy(dv_of(e), to.lkey, to.addr, from.lkey, from.addr, from.length);
    CHECK_EQ(ibv_wr_complete(qp), 0);
}

SOLO_CASE(card_copies_memory)
{
    default_pd = open_devx_domain();
    struct endpoint *e = key_endpoint(0);
    connect_locally(e, e);
    struct region from = new_region(MIB), to = new_region(MIB + 2);
    fill(from.bytes, MIB, 1);
    post_copy(e, local(&to, 1, MIB), whole(&from));
    CHECK_EQ(expect_success(e).opcode, (enum ibv_wc_opcode)MLX5DV_WC_MEMCPY);
    CHECK_FILLED(to.bytes + 1, MIB, 1);
    CHECK_BLANK(to.bytes, 1);

    struct mlx5dv_mkey *swapped = new_key(default_pd, 2, false);
    configure_key(e, swapped, (struct ibv_sge[]){local(&from, 100, 50), local(&from, 0, 100)}, 2, NULL);
    post_copy(e, local(&to, 0, 150), (struct ibv_sge){0, 150, swapped->lkey});
    expect_success(e);
    CHECK_SAME(to.bytes, from.bytes + 100, 50);
    CHECK_SAME(to.bytes + 50, from.bytes, 100);

    blank(to.bytes, MIB);
    post_copy(e, local(&to, 3, MIB - 1), whole(&from));
    expect(e, IBV_WC_LOC_PROT_ERR);
    CHECK_BLANK(to.bytes, MIB);
}

static void post_raw(struct endpoint *e, uint8_t opcode, struct ibv_sge from, struct ibv_sge to)
{
    struct { struct mlx5_wqe_ctrl_seg control; struct mlx5_wqe_raddr_seg to; struct mlx5_wqe_data_seg from; } wqe = {
        .to = {htobe64(to.addr), htobe32(to.lkey)}};
    mlx5dv_set_ctrl_seg(&wqe.control, 0, opcode, 0, e->qp->qp_num, MLX5_WQE_CTRL_CQ_UPDATE, 3, 0, 0);
    mlx5dv_set_data_seg(&wqe.from, from.length, from.lkey, from.addr);
    ibv_wr_start(ibv_qp_to_qp_ex(e->qp));
    mlx5dv_wr_raw_wqe(dv_of(e), &wqe);
    CHECK_EQ(ibv_wr_complete(ibv_qp_to_qp_ex(e->qp)), 0);
}

SOLO_CASE(raw_requests)
{
    struct mlx5dv_qp_init_attr dv = {MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS,
                                     .send_ops_flags = MLX5DV_QP_EX_WITH_RAW_WQE};
    struct endpoint *e = new_endpoint(.extended = true, .dv = &dv);
    connect_locally(e, e);
    struct region from = new_region(PAGE), to = new_region(PAGE);
    fill(from.bytes, PAGE, 1);
    post_raw(e, MLX5_OPCODE_RDMA_WRITE, whole(&from), exposed(&to, 0));
    expect_success(e);
    CHECK_FILLED(to.bytes, PAGE, 1);
    /* This queue pair was not made to copy memory. */
    post_raw(e, MLX5_OPCODE_MMO, whole(&from), exposed(&to, 0));
    expect(e, IBV_WC_LOC_QP_OP_ERR);
}

static struct ibv_cq *cq_with_entries_of(unsigned size)
{
    struct mlx5dv_cq_init_attr dv = {MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, .cqe_size = size};
    struct ibv_cq_ex *cq = mlx5dv_create_cq(default_pd->context, &(struct ibv_cq_init_attr_ex){.cqe = 15}, &dv);
    CHECK(cq);
    return ibv_cq_ex_to_cq(cq);
}

/* Data that is in a completion reaches its buffer only when the library reads that. */
static void check_scattered(struct endpoint *from, struct endpoint *to, size_t most)
{
    struct region source = new_region(PAGE), sink = new_region(PAGE);
    for (size_t length = 1; length <= most + 2; length++) {
        note("%zu bytes, of at most %zu", length, most);
        fill(source.bytes, length, length);
        blank(sink.bytes, PAGE);
        post_receive(to, 0, whole(&sink));
        perform(from, IBV_WR_SEND_WITH_IMM, .local = local(&source, 0, length), .immediate = 5);
        if (length <= most)
            CHECK_BLANK(sink.bytes, length);
        else
            CHECK_FILLED(sink.bytes, length, length);
        struct ibv_wc wc = expect_success(to);
        CHECK(wc.byte_len == length && be32toh(wc.imm_data) == 5);
        CHECK_FILLED(sink.bytes, length, length);
        CHECK_BLANK(sink.bytes + length, 64);
    }
}

static struct endpoint *scattering(uint32_t flag, unsigned entry_size)
{
    struct mlx5dv_qp_init_attr dv = {MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS, .create_flags = flag};
    return new_endpoint(.cq = cq_with_entries_of(entry_size), .dv = &dv,
                        .access = REMOTE_ACCESS | IBV_ACCESS_REMOTE_ATOMIC);
}

SOLO_CASE(small_messages_travel_in_completions)
{
    struct { uint32_t flag; unsigned entry_size, most; } kinds[] = {
        {MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE, 64, 32},
        {0, 128, 64},
        {MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE, 128, 0},
    };
    for (size_t i = 0; i < COUNT(kinds); i++) {
        struct endpoint *from = new_endpoint(), *to = scattering(kinds[i].flag, kinds[i].entry_size);
        connect_locally(from, to);
        check_scattered(from, to, kinds[i].most);
    }
    struct endpoint *initiator = new_initiator(), *target = new_target(.cq = cq_with_entries_of(128));
    initiator->usual_way = way_to(target->address);
    check_scattered(initiator, target, 64);
}

SOLO_CASE(fetched_words_travel_in_completions)
{
    uint64_t *words = calloc(2, sizeof *words);
    struct region region = region_over(default_pd, words, 16, FULL_ACCESS | IBV_ACCESS_REMOTE_ATOMIC);
    struct endpoint *e = scattering(MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE, 64);
    connect_locally(e, e);
    words[0] = 41, words[1] = 0;
    struct ibv_sge result = local(&region, 8, 8);
    struct ibv_send_wr *refused, wr = {
        .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .send_flags = IBV_SEND_SIGNALED, .sg_list = &result,
        .num_sge = 1, .wr.atomic = {(uintptr_t)words, .compare_add = 1, .rkey = region.mr->rkey}};
    CHECK_EQ(ibv_post_send(e->qp, &wr, &refused), 0);
    struct mlx5dv_cq ring;
    CHECK_EQ(mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {e->cq, &ring}}, MLX5DV_OBJ_CQ), 0);
    volatile uint8_t *kind = (uint8_t *)ring.buf + 63;
    AWAIT(*kind >> 4 == MLX5_CQE_REQ);
    CHECK_EQ(*kind & 0xc, MLX5_INLINE_SCATTER_32);
    CHECK(words[0] == 42 && words[1] == 0);
    expect_success(e);
    CHECK_EQ(words[1], 41);
}
