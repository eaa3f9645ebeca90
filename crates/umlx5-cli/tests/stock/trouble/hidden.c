/* Bugs that a real card lets pass, and their correct twins, of which nothing is said. */
#include "loopback.h"
#include "said.h"

#include <sys/mman.h>

SOLO_CASE(memory_was_replaced)
{
    struct endpoint *e = new_endpoint();
    connect_locally(e, e);
    uint8_t *page = map_pages(PAGE, PROT_READ | PROT_WRITE);
    struct region region = region_over(default_pd, page, PAGE, FULL_ACCESS);
    CHECK(mmap(page, PAGE, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == page);
    complete(e, IBV_WC_LOC_PROT_ERR, SEND, .local = whole(&region));
    said_bug(e, "its send of 4096 bytes failed with IBV_WC_LOC_PROT_ERR: local key %#x: its memory at %p was unmapped "
                "or replaced after it was registered; a real card would go on using the old pages", region.mr->lkey, page);
}

SOLO_CASE(memory_was_replaced_after_a_flood)
{
    for (int i = 0; i < 30; i++)
        CHECK_REFUSED(ibv_reg_mr(default_pd, (void *)PAGE, 1, 0), EFAULT);
    case_memory_was_replaced();
}

/* A queue pair that is connected to itself, and an indirect key that it can load. */
struct rig {
    struct endpoint *e;
    struct ibv_qp_ex *qp;
    struct mlx5dv_qp_ex *dv;
    struct mlx5dv_mkey *key;
    struct region region;
};

static struct rig new_rig(void)
{
    struct ibv_pd *pd = open_devx_domain();
    struct endpoint *e = new_endpoint(.pd = pd);
    struct ibv_qp_init_attr_ex attr = {
        .qp_type = IBV_QPT_RC, .send_cq = e->cq, .recv_cq = e->cq, .cap = {8, 0, 1, 0, 256}, .pd = pd,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_LOCAL_INV,
    };
    struct mlx5dv_qp_init_attr dv_attr = {
        .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS,
        .send_ops_flags = MLX5DV_QP_EX_WITH_MR_LIST | MLX5DV_QP_EX_WITH_RAW_WQE,
    };
    CHECK(e->qp = mlx5dv_create_qp(pd->context, &attr, &dv_attr));
    e->address.qpn = e->qp->qp_num;
    connect_locally(e, e);
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
    struct mlx5dv_mkey_init_attr key_attr = {pd, MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT, 4};
    return (struct rig){e, qp, mlx5dv_qp_ex_from_ibv_qp_ex(qp), mlx5dv_create_mkey(&key_attr),
                        region_over(pd, calloc(1, PAGE), PAGE, FULL_ACCESS)};
}

static void load_key(struct rig *rig)
{
    struct ibv_sge piece = local(&rig->region, 0, 8);
    ibv_wr_start(rig->qp);
    rig->qp->wr_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED;
    mlx5dv_wr_mr_list(rig->dv, rig->key, FULL_ACCESS, 1, &piece);
    CHECK_EQ(ibv_wr_complete(rig->qp), 0);
}

/* Adds a write from the key. It is built by hand, since the library would fence it. */
static void add_write(struct rig *rig, uint8_t fence)
{
    struct {
        struct mlx5_wqe_ctrl_seg control;
        struct mlx5_wqe_raddr_seg remote;
        struct mlx5_wqe_data_seg data;
    } wqe = {.remote = {htobe64((uintptr_t)rig->region.bytes + 8), htobe32(rig->region.mr->rkey), 0}};
    mlx5dv_set_ctrl_seg(&wqe.control, 0, MLX5_OPCODE_RDMA_WRITE, 0, rig->e->qp->qp_num,
                        MLX5_WQE_CTRL_CQ_UPDATE | fence, 3, 0, 0);
    mlx5dv_set_data_seg(&wqe.data, 8, rig->key->lkey, 0);
    mlx5dv_wr_raw_wqe(rig->dv, &wqe);
}

static void post_write(struct rig *rig, uint8_t fence)
{
    ibv_wr_start(rig->qp);
    add_write(rig, fence);
    CHECK_EQ(ibv_wr_complete(rig->qp), 0);
}

static void write_and_invalidate(struct rig *rig, unsigned flags)
{
    load_key(rig), expect_success(rig->e);
    ibv_wr_start(rig->qp);
    add_write(rig, 0);
    rig->qp->wr_flags = IBV_SEND_SIGNALED | flags;
    ibv_wr_local_inv(rig->qp, rig->key->lkey);
    CHECK_EQ(ibv_wr_complete(rig->qp), 0);
    expect_success(rig->e), expect_success(rig->e);
}

SOLO_CASE(key_used_without_a_fence)
{
    struct rig rig = new_rig();
    load_key(&rig), post_write(&rig, 0);
    expect_success(rig.e), expect_success(rig.e);
    said_bug(rig.e, "its write of 8 bytes at %p with rkey %#x uses key %#x with no fence after the key's UMR, and could "
                    "overtake that; set MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE, or wait for the UMR to complete",
             rig.region.bytes + 8, rig.region.mr->rkey, rig.key->lkey);
}

SOLO_CASE(key_invalidated_under_a_write)
{
    struct rig rig = new_rig();
    write_and_invalidate(&rig, 0);
    said_bug(rig.e, "key %#x is rebound or invalidated while an earlier write of 8 bytes at %p with rkey %#x may still "
                    "be using it; wait for that to complete, or post the change with IBV_SEND_FENCE",
             rig.key->lkey, rig.region.bytes + 8, rig.region.mr->rkey);
}

SOLO_CASE(fences_and_completions_make_it_safe)
{
    struct rig rig = new_rig();
    write_and_invalidate(&rig, IBV_SEND_FENCE);

    load_key(&rig), post_write(&rig, MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE);
    expect_success(rig.e), expect_success(rig.e);
    ibv_wr_start(rig.qp);
    rig.qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_local_inv(rig.qp, rig.key->lkey);
    CHECK_EQ(ibv_wr_complete(rig.qp), 0);
    expect_success(rig.e);
}

SOLO_CASE(objects_are_left)
{
    new_endpoint(), new_region(1), new_region(1);
    struct ibv_pd *pd = open_domain();
    region_over(pd, malloc(1), 1, 0);
    CHECK_EQ(ibv_close_device(pd->context), 0);
}

static struct region kept;

__attribute__((destructor)) static void free_kept(void)
{
    if (kept.mr)
        free_region(&kept);
}

SOLO_CASE(a_destructor_tidies_up)
{
    kept = new_region(1);
}

/* Runs $COMMAND with 70 regions, a connection that has moved 4096 bytes, and one that has failed. */
SOLO_CASE(objects_held_for_a_command)
{
    struct endpoint *a = new_endpoint(), *b = new_endpoint(), *failed = new_endpoint();
    connect_locally(a, b), connect_locally(failed, failed);
    struct region region = new_region(PAGE);
    for (int i = 1; i < 70; i++)
        region_over(default_pd, region.bytes, i, 0);
    perform(a, WRITE, .local = whole(&region), .remote = whole(&region));
    complete(failed, IBV_WC_LOC_PROT_ERR, SEND, .local = {0, 1, 0});
    said("queue pair %#x: RC, RTS, domain %#x, connected to %#x", a->qp->qp_num, default_pd->handle, b->qp->qp_num);
    said("region %#x: 4096 bytes at %p, domain %#x, LOCAL_WRITE | REMOTE_READ | REMOTE_WRITE", region.mr->rkey,
         region.bytes, default_pd->handle);
    CHECK_EQ(system(getenv("COMMAND")), 0);
}
