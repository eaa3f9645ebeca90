/* Creates queue pairs and walks them through their states. */
#include "verbs.h"

static void create_cq(struct endpoint *e)
{
    struct ibv_context *context = e->options.pd->context;
    unsigned entries = 2 * e->options.depth;
    if (e->options.extended) {
        struct ibv_cq_init_attr_ex attr = {.cqe = entries, .wc_flags = IBV_WC_STANDARD_FLAGS};
        e->cq_ex = ibv_create_cq_ex(context, &attr);
        e->cq = ibv_cq_ex_to_cq(e->cq_ex);
    } else {
        e->cq = ibv_create_cq(context, entries, NULL, NULL, 0);
    }
    CHECK(e->cq);
}

struct endpoint *create_endpoint(struct options options)
{
    struct endpoint *e = malloc(sizeof *e);
    CHECK(e);
    *e = (struct endpoint){.options = options, .cq = options.cq};
    if (!e->cq)
        create_cq(e);

    struct ibv_qp_init_attr_ex attr = {
        .qp_type = options.type,
        .srq = options.srq,
        .xrcd = options.xrcd,
        .send_cq = e->cq,
        .recv_cq = e->cq,
        .cap = {options.depth, options.depth, options.max_sge, options.max_sge, options.max_inline},
        .sq_sig_all = options.signal_all,
        .comp_mask = IBV_QP_INIT_ATTR_PD | (options.extended ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
        .pd = options.pd,
        .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM |
                          IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
                          IBV_QP_EX_WITH_RDMA_READ,
    };
    if (options.type == IBV_QPT_XRC_SEND || options.type == IBV_QPT_DRIVER || options.xrcd)
        attr.cap.max_recv_wr = 0;
    if (options.xrcd)
        attr.comp_mask = IBV_QP_INIT_ATTR_XRCD;
    e->qp = options.dv ? mlx5dv_create_qp(options.pd->context, &attr, options.dv)
                       : ibv_create_qp_ex(options.pd->context, &attr);
    CHECK(e->qp);
    /* Just short of 2^24, so that every case also wraps the sequence number. */
    e->address = (struct address){port_attributes().lid, e->qp->qp_num, .psn = 0xfffff0 + parent};
    if (!e->address.lid)
        CHECK_EQ(ibv_query_gid(options.pd->context, PORT, 0, &e->address.gid), 0);
    return e;
}

void free_endpoint(struct endpoint *e)
{
    if (e->qp)
        CHECK_EQ(ibv_destroy_qp(e->qp), 0);
    if (!e->options.cq)
        CHECK_EQ(ibv_destroy_cq(e->cq), 0);
    free(e);
}

int attributes_for(const struct endpoint *e, enum ibv_qp_state state, struct ibv_qp_attr *attr)
{
    *attr = (struct ibv_qp_attr){
        .qp_state = state,
        .port_num = PORT,
        .qkey = QKEY,
        .qp_access_flags = e->options.access,
        .ah_attr = {.dlid = e->peer.lid,
                    .is_global = !e->address.lid,
                    .grh = {.dgid = e->peer.gid, .hop_limit = !e->address.lid},
                    .port_num = PORT},
        .path_mtu = IBV_MTU_2048,
        .dest_qp_num = e->peer.qpn,
        .rq_psn = e->peer.psn,
        .max_dest_rd_atomic = 8,
        .min_rnr_timer = 10,
        .sq_psn = e->address.psn,
        .max_rd_atomic = 4,
        .timeout = e->options.timeout,
        .retry_cnt = e->options.retry_count,
        .rnr_retry = e->options.rnr_retry,
    };
    enum ibv_qp_type type = e->options.type;
    bool dynamic = type == IBV_QPT_DRIVER, dc_target = dynamic && e->options.srq;
    if (dynamic && state == IBV_QPS_INIT)
        return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (dc_target ? IBV_QP_ACCESS_FLAGS : 0);
    if (dynamic && state == IBV_QPS_RTR)
        return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | (dc_target ? IBV_QP_MIN_RNR_TIMER : 0);
    bool datagram = type == IBV_QPT_UD,
         requests = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND || dynamic,
         responds = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV;
    switch (state) {
    case IBV_QPS_INIT:
        return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
               (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    case IBV_QPS_RTR:
        return IBV_QP_STATE |
               (datagram ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
               (responds ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
    case IBV_QPS_RTS:
        return IBV_QP_STATE | IBV_QP_SQ_PSN | (requests || responds ? IBV_QP_TIMEOUT : 0) |
               (requests ? IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY : 0);
    default:
        return IBV_QP_STATE;
    }
}

void move_to(struct endpoint *e, enum ibv_qp_state state)
{
    struct ibv_qp_attr attr;
    int mask = attributes_for(e, state, &attr);
    CHECK_EQ(ibv_modify_qp(e->qp, &attr, mask), 0);
}

void bring_up_to(struct endpoint *e, enum ibv_qp_state state)
{
    for (enum ibv_qp_state next = IBV_QPS_INIT; next <= state && next <= IBV_QPS_RTS; next++)
        move_to(e, next);
    if (state > IBV_QPS_RTS)
        move_to(e, state);
}

enum ibv_qp_state state_of(const struct endpoint *e)
{
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    CHECK_EQ(ibv_query_qp(e->qp, &attr, IBV_QP_STATE, &init), 0);
    return attr.qp_state;
}

void meet_peer(struct endpoint *e)
{
    e->peer = e->address;
    swap(&e->peer);
}

struct endpoint *connect_to_peer(struct endpoint *e)
{
    meet_peer(e);
    bring_up_to(e, IBV_QPS_RTS);
    barrier();
    return e;
}

void connect_locally(struct endpoint *a, struct endpoint *b)
{
    a->peer = b->address;
    b->peer = a->address;
    bring_up_to(a, IBV_QPS_RTS);
    if (b != a)
        bring_up_to(b, IBV_QPS_RTS);
}
