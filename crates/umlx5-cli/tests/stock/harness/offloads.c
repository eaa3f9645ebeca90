/* Sets up dynamically connected endpoints and signature keys. */
#include "offloads.h"

struct endpoint *create_initiator(struct options options)
{
    options.extended = true;
    options.dv = &(struct mlx5dv_qp_init_attr){MLX5DV_QP_INIT_ATTR_MASK_DC,
                                               .dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI};
    struct endpoint *e = create_endpoint(options);
    bring_up_to(e, IBV_QPS_RTS);
    return e;
}

struct endpoint *create_target(struct options options)
{
    struct ibv_srq_init_attr shape = {.attr = {options.depth, options.max_sge}};
    options.srq = options.srq ?: ibv_create_srq(options.pd, &shape);
    CHECK(options.srq);
    options.dv = &(struct mlx5dv_qp_init_attr){
        MLX5DV_QP_INIT_ATTR_MASK_DC, .dc_init_attr = {MLX5DV_DCTYPE_DCT, .dct_access_key = DC_KEY}};
    struct endpoint *e = create_endpoint(options);
    bring_up_to(e, IBV_QPS_RTR);
    e->address.qpn = e->qp->qp_num;
    return e;
}

struct destination way_to(struct address target)
{
    struct ibv_ah_attr path = {.dlid = target.lid, .port_num = PORT, .is_global = !target.lid,
                               .grh = {.dgid = target.gid, .hop_limit = !target.lid}};
    struct ibv_ah *ah = ibv_create_ah(default_pd, &path);
    CHECK(ah);
    return (struct destination){ah, target.qpn, DC_KEY};
}

struct endpoint *connect_dynamically(struct options options)
{
    options.type = IBV_QPT_DRIVER;
    struct endpoint *e = parent ? create_initiator(options) : create_target(options);
    meet_peer(e);
    e->usual_way = way_to(e->peer);
    return e;
}

struct endpoint *create_key_endpoint(uint32_t create_flags, struct options options)
{
    options.extended = true;
    options.max_inline = 512;
    options.dv = &(struct mlx5dv_qp_init_attr){
        MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS | MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS,
        create_flags, .send_ops_flags = MLX5DV_QP_EX_WITH_MKEY_CONFIGURE | MLX5DV_QP_EX_WITH_MEMCPY};
    return create_endpoint(options);
}

struct mlx5dv_qp_ex *dv_of(struct endpoint *e)
{
    return mlx5dv_qp_ex_from_ibv_qp_ex(ibv_qp_to_qp_ex(e->qp));
}

struct mlx5dv_mkey *new_key(struct ibv_pd *pd, unsigned pieces, bool signs)
{
    uint32_t flags = MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT |
                     (signs ? MLX5DV_MKEY_INIT_ATTR_FLAGS_BLOCK_SIGNATURE : 0);
    struct mlx5dv_mkey *key = mlx5dv_create_mkey(&(struct mlx5dv_mkey_init_attr){pd, flags, pieces});
    CHECK(key);
    return key;
}

void configure_key(struct endpoint *e, struct mlx5dv_mkey *key, const struct ibv_sge *pieces,
                   unsigned count, const struct mlx5dv_sig_block_attr *signatures)
{
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
    ibv_wr_start(qp);
    qp->wr_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
    struct mlx5dv_mkey_conf_attr afresh = {.conf_flags = MLX5DV_MKEY_CONF_FLAG_RESET_SIG_ATTR};
    mlx5dv_wr_mkey_configure(dv_of(e), key, 2 + !!signatures, &afresh);
    mlx5dv_wr_set_mkey_access_flags(dv_of(e), FULL_ACCESS);
    mlx5dv_wr_set_mkey_layout_list(dv_of(e), count, pieces);
    if (signatures)
        mlx5dv_wr_set_mkey_sig_block(dv_of(e), signatures);
    CHECK_EQ(ibv_wr_complete(qp), 0);
    expect_success(e);
}
