/* Memory windows and the keys of mlx5dv_create_mkey. The child owns them, and the parent uses them. */
#include "loopback.h"

#define LOCAL_ONLY (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)

static struct region blank_region(struct ibv_pd *pd)
{
    uint8_t *bytes = malloc(PAGE);
    blank(bytes, PAGE);
    return region_over(pd, bytes, PAGE, LOCAL_ONLY);
}

/* Both sides call this to have the parent write pattern 1 to the child's `target`. */
static void parent_writes(struct endpoint *e, struct ibv_sge target, enum ibv_wc_status status)
{
    swap(&target);
    if (parent) {
        struct region source = blank_region(e->options.pd);
        fill(source.bytes, target.length, 1);
        complete(e, status, WRITE, .local = local(&source, 0, target.length), .remote = target);
    }
    barrier();
}

static struct ibv_sge through(uint32_t rkey, const uint8_t *address, uint32_t length)
{
    return (struct ibv_sge){(uintptr_t)address, length, rkey};
}

static void check_window_filled(const struct region *region)
{
    if (parent)
        return;
    CHECK_BLANK(region->bytes, 100);
    CHECK_FILLED(region->bytes + 100, 50, 1);
    CHECK_BLANK(region->bytes + 150, PAGE - 150);
}

CASE(window_of_type_1)
{
    struct region region = blank_region(default_pd);
    uint8_t *start = region.bytes + 100;
    struct ibv_mw *window = ibv_alloc_mw(default_pd, IBV_MW_TYPE_1);
    CHECK(window);
    struct ibv_mw_bind bind = {0, IBV_SEND_SIGNALED, {region.mr, (uintptr_t)start, 50, REMOTE_ACCESS}};
    struct endpoint *e = connected();
    uint32_t keys[2];
    for (size_t i = 0; i < COUNT(keys); i++) {
        CHECK_EQ(ibv_bind_mw(e->qp, window, &bind), 0);
        CHECK_EQ(expect_success(e).opcode, IBV_WC_BIND_MW);
        keys[i] = window->rkey;
    }
    parent_writes(connected(), through(keys[1], start, 50), IBV_WC_SUCCESS);
    parent_writes(connected(), through(keys[1], start + 1, 50), IBV_WC_REM_ACCESS_ERR);
    parent_writes(connected(), through(keys[0], start + 1, 8), IBV_WC_REM_ACCESS_ERR);
    CHECK_EQ(ibv_dealloc_mw(window), 0);
    parent_writes(e, through(keys[1], start + 1, 8), IBV_WC_REM_ACCESS_ERR);
    check_window_filled(&region);
}

static void post_signalled(struct endpoint *e, struct ibv_send_wr wr)
{
    struct ibv_send_wr *refused;
    wr.send_flags = IBV_SEND_SIGNALED;
    CHECK_EQ(ibv_post_send(e->qp, &wr, &refused), 0);
    expect_success(e);
}

CASE(window_of_type_2)
{
    struct region region = blank_region(default_pd);
    uint8_t *start = region.bytes + 100;
    struct ibv_mw *window = ibv_alloc_mw(default_pd, IBV_MW_TYPE_2);
    CHECK(window);
    uint32_t rkey = window->rkey;
    for (int remotely = 0; remotely <= 1; remotely++) {
        struct endpoint *e = connected();
        uint32_t peer_key = rkey = ibv_inc_rkey(rkey);
        struct ibv_mw_bind_info part = {region.mr, (uintptr_t)start, 50, REMOTE_ACCESS};
        post_signalled(e, (struct ibv_send_wr){.opcode = IBV_WR_BIND_MW, .bind_mw = {window, rkey, part}});
        post_receive(e, 0, whole(&region));
        swap(&peer_key);
        parent_writes(connected(), through(rkey, start + 1, 8), IBV_WC_REM_ACCESS_ERR);
        parent_writes(e, through(rkey, start, 50), IBV_WC_SUCCESS);

        if (!remotely) {
            post_signalled(e, (struct ibv_send_wr){.opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = rkey});
        } else if (parent) {
            post_signalled(e, (struct ibv_send_wr){.opcode = IBV_WR_SEND_WITH_INV, .invalidate_rkey = peer_key});
        } else {
            struct ibv_wc received = expect_success(e);
            CHECK(received.wc_flags & IBV_WC_WITH_INV);
            CHECK_EQ(received.invalidated_rkey, rkey);
        }
        parent_writes(e, through(rkey, start + 1, 8), IBV_WC_REM_ACCESS_ERR);
    }
    check_window_filled(&region);
}

/* An indirect key, two regions to make it of, and a queue pair that can load it. */
struct layout {
    struct endpoint *e;
    struct ibv_qp_ex *qp;
    struct mlx5dv_qp_ex *dv;
    struct mlx5dv_mkey *key;
    struct region a, b;
};

/* Returns with a work request begun. */
static struct layout begin_layout(void)
{
    struct ibv_pd *pd = open_devx_domain();
    struct endpoint *e = new_endpoint(.pd = pd);
    struct ibv_qp_init_attr_ex attr = {
        .qp_type = IBV_QPT_RC,
        .send_cq = e->cq,
        .recv_cq = e->cq,
        .cap = {.max_send_wr = 8, .max_send_sge = 1, .max_inline_data = 256},
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = pd,
        .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_LOCAL_INV,
    };
    struct mlx5dv_qp_init_attr dv_attr = {
        .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS,
        .send_ops_flags = MLX5DV_QP_EX_WITH_MR_LIST | MLX5DV_QP_EX_WITH_MR_INTERLEAVED |
                          MLX5DV_QP_EX_WITH_MKEY_CONFIGURE,
    };
    CHECK_EQ(ibv_destroy_qp(e->qp), 0);
    CHECK(e->qp = mlx5dv_create_qp(pd->context, &attr, &dv_attr));
    e->address.qpn = e->qp->qp_num;

    struct mlx5dv_mkey_init_attr key_attr = {pd, MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT, 4};
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(connect_to_peer(e)->qp);
    struct layout l = {e, qp, mlx5dv_qp_ex_from_ibv_qp_ex(qp), mlx5dv_create_mkey(&key_attr),
                       blank_region(pd), blank_region(pd)};
    CHECK(l.key);
    ibv_wr_start(qp);
    qp->wr_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
    return l;
}

static void begin_configuring(struct layout *l)
{
    mlx5dv_wr_mkey_configure(l->dv, l->key, 2, &(struct mlx5dv_mkey_conf_attr){0});
    mlx5dv_wr_set_mkey_access_flags(l->dv, FULL_ACCESS);
}

/* Loads the key and has the parent fill it. It must then hold `turns` of `pattern`, and no more. */
static void check_layout(struct layout *l, const struct mlx5dv_mr_interleaved pattern[2], size_t turns)
{
    CHECK_EQ(ibv_wr_complete(l->qp), 0);
    expect_success(l->e);
    uint32_t length = turns * (pattern[0].bytes_count + pattern[1].bytes_count);
    parent_writes(l->e, through(l->key->rkey, NULL, length), IBV_WC_SUCCESS);
    struct endpoint *other = connected(.pd = l->e->options.pd);
    parent_writes(other, through(l->key->rkey, NULL, length + 1), IBV_WC_REM_ACCESS_ERR);

    post_signalled(l->e, (struct ibv_send_wr){.opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = l->key->rkey});
    parent_writes(l->e, through(l->key->rkey, NULL, 1), IBV_WC_REM_ACCESS_ERR);
    CHECK_EQ(mlx5dv_destroy_mkey(l->key), 0);
    if (parent)
        return;

    uint8_t written[PAGE], wanted[2][PAGE], *regions[] = {l->a.bytes, l->b.bytes}, *next = written;
    fill(written, length, 1);
    for (size_t i = 0; i < 2 * turns; i++) {
        const struct mlx5dv_mr_interleaved *piece = &pattern[i % 2];
        size_t offset = piece->addr - (uintptr_t)regions[i % 2];
        if (i < 2)
            blank(wanted[i], PAGE);
        offset += i / 2 * (piece->bytes_count + piece->bytes_skip);
        memcpy(wanted[i % 2] + offset, next, piece->bytes_count);
        next += piece->bytes_count;
    }
    CHECK_SAME(regions[0], wanted[0], PAGE);
    CHECK_SAME(regions[1], wanted[1], PAGE);
}

static void use_layout(bool interleaved, bool configured)
{
    struct layout l = begin_layout();
    struct ibv_sge list[] = {local(&l.a, 3, 101), local(&l.b, 40, 8)};
    struct mlx5dv_mr_interleaved pattern[] = {{list[0].addr, list[0].length, 27, list[0].lkey},
                                              {list[1].addr, list[1].length, 0, list[1].lkey}};
    size_t turns = interleaved ? 9 : 1;
    if (configured)
        begin_configuring(&l);
    if (interleaved && configured)
        mlx5dv_wr_set_mkey_layout_interleaved(l.dv, turns, 2, pattern);
    else if (interleaved)
        mlx5dv_wr_mr_interleaved(l.dv, l.key, FULL_ACCESS, turns, 2, pattern);
    else if (configured)
        mlx5dv_wr_set_mkey_layout_list(l.dv, 2, list);
    else
        mlx5dv_wr_mr_list(l.dv, l.key, FULL_ACCESS, 2, list);
    check_layout(&l, pattern, turns);
}

CASE(key_with_a_list)
{
    use_layout(false, false);
}

CASE(key_with_interleaved_pieces)
{
    use_layout(true, false);
}

CASE(key_configured_with_a_list)
{
    use_layout(false, true);
}

CASE(key_configured_with_interleaved_pieces)
{
    use_layout(true, true);
}

CASE(list_longer_than_its_key)
{
    struct layout l = begin_layout();
    struct ibv_sge list[5];
    for (size_t i = 0; i < COUNT(list); i++)
        list[i] = local(&l.a, i, 1);
    mlx5dv_wr_mr_list(l.dv, l.key, FULL_ACCESS, COUNT(list), list);
    CHECK_EQ(ibv_wr_complete(l.qp), ENOMEM);
    parent_writes(l.e, through(l.key->rkey, NULL, 1), IBV_WC_REM_ACCESS_ERR);
}
