/* What ibv_modify_qp accepts and refuses, and what ibv_query_qp then reports. */
#include "verbs.h"

static struct endpoint *endpoint_in(enum ibv_qp_state state)
{
    struct endpoint *e = new_endpoint(.depth = 1);
    e->peer = e->address;
    bring_up_to(e, state);
    CHECK_EQ(state_of(e), state);
    return e;
}

static void check_invalid(struct endpoint *e, struct ibv_qp_attr *attr, int mask)
{
    enum ibv_qp_state before = state_of(e);
    CHECK_EQ(ibv_modify_qp(e->qp, attr, mask), EINVAL);
    CHECK_EQ(state_of(e), before);
}

static bool is_legal(enum ibv_qp_state from, enum ibv_qp_state to)
{
    switch (to) {
    case IBV_QPS_RESET:
        return true;
    case IBV_QPS_INIT:
        return from == IBV_QPS_RESET || from == IBV_QPS_INIT;
    case IBV_QPS_RTR:
        return from == IBV_QPS_INIT;
    case IBV_QPS_RTS:
        return from == IBV_QPS_RTR || from == IBV_QPS_RTS;
    default:
        return from != IBV_QPS_RESET;
    }
}

SOLO_CASE(every_state_change)
{
    static const enum ibv_qp_state states[] = {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR,
                                               IBV_QPS_RTS, IBV_QPS_ERR};
    for (size_t i = 0; i < COUNT(states) * COUNT(states); i++) {
        enum ibv_qp_state from = states[i / COUNT(states)], to = states[i % COUNT(states)];
        note("from state %d to %d", from, to);
        struct endpoint *e = endpoint_in(from);
        struct ibv_qp_attr attr;
        int mask = attributes_for(e, to, &attr);
        if (is_legal(from, to)) {
            CHECK_EQ(ibv_modify_qp(e->qp, &attr, from == to ? IBV_QP_STATE : mask), 0);
            CHECK_EQ(state_of(e), to);
        } else {
            check_invalid(e, &attr, mask);
            check_invalid(e, &attr, IBV_QP_STATE);
        }
        free_endpoint(e);
    }
}

SOLO_CASE(missing_and_surplus_attributes)
{
    struct endpoint *e = endpoint_in(IBV_QPS_RESET);
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        struct ibv_qp_attr attr;
        int mask = attributes_for(e, state, &attr);
        for (int bit = IBV_QP_STATE; bit <= IBV_QP_DEST_QPN; bit <<= 1) {
            note("entering state %d without %#x", state, bit);
            if (mask & bit)
                check_invalid(e, &attr, mask & ~bit);
        }
        note("entering state %d with a Q_Key", state);
        check_invalid(e, &attr, mask | IBV_QP_QKEY);
        move_to(e, state);
    }
}

#define CHECK_BAD_VALUE(state, field, value)                                                       \
    do {                                                                                           \
        note("%s = %s", #field, #value);                                                           \
        struct endpoint *e = endpoint_in(state - 1);                                               \
        struct ibv_qp_attr attr;                                                                   \
        int mask = attributes_for(e, state, &attr);                                                \
        attr.field = value;                                                                        \
        check_invalid(e, &attr, mask);                                                             \
        move_to(e, state);                                                                         \
    } while (0)

SOLO_CASE(attributes_out_of_range)
{
    struct ibv_device_attr device = device_attributes();
    CHECK_BAD_VALUE(IBV_QPS_INIT, port_num, 0);
    CHECK_BAD_VALUE(IBV_QPS_INIT, port_num, device.phys_port_cnt + 1);
    CHECK_BAD_VALUE(IBV_QPS_INIT, pkey_index, port_attributes().pkey_tbl_len);
    CHECK_BAD_VALUE(IBV_QPS_RTR, path_mtu, 0);
    CHECK_BAD_VALUE(IBV_QPS_RTR, path_mtu, IBV_MTU_4096 + 1);
    CHECK_BAD_VALUE(IBV_QPS_RTR, ah_attr.port_num, device.phys_port_cnt + 1);
    CHECK_BAD_VALUE(IBV_QPS_RTR, max_dest_rd_atomic, device.max_qp_rd_atom + 1);
    CHECK_BAD_VALUE(IBV_QPS_RTS, max_rd_atomic, device.max_qp_init_rd_atom + 1);
}

CASE(query_returns_what_was_set)
{
    struct endpoint *e = connected(.depth = 20, .max_sge = 3, .timeout = 17, .retry_count = 5,
                                   .rnr_retry = 3, .access = IBV_ACCESS_REMOTE_READ);
    struct ibv_qp_attr set, got;
    struct ibv_qp_init_attr init;
    int mask = IBV_QP_CAP;
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
        mask |= attributes_for(e, state, &set);
    CHECK_EQ(ibv_query_qp(e->qp, &got, mask, &init), 0);

#define CHECK_KEPT(field) CHECK_EQ(got.field, set.field)
    CHECK_KEPT(qp_state);
    CHECK_KEPT(port_num);
    CHECK_KEPT(pkey_index);
    CHECK_KEPT(qp_access_flags);
    CHECK_KEPT(ah_attr.dlid);
    CHECK_KEPT(ah_attr.port_num);
    CHECK_KEPT(path_mtu);
    CHECK_KEPT(dest_qp_num);
    CHECK_KEPT(rq_psn);
    CHECK_KEPT(sq_psn);
    CHECK_KEPT(max_dest_rd_atomic);
    CHECK_KEPT(max_rd_atomic);
    CHECK_KEPT(min_rnr_timer);
    CHECK_KEPT(timeout);
    CHECK_KEPT(retry_cnt);
    CHECK_KEPT(rnr_retry);
    CHECK(init.send_cq == e->cq && init.recv_cq == e->cq);
    CHECK(init.cap.max_send_wr >= 20 && init.cap.max_recv_wr >= 20);
    CHECK(init.cap.max_send_sge >= 3 && init.cap.max_recv_sge >= 3);
}

CASE(rights_change_on_a_live_queue_pair)
{
    struct endpoint *e = connected(.access = 0);
    struct ibv_qp_attr attr = {.qp_access_flags = REMOTE_ACCESS};
    CHECK_EQ(ibv_modify_qp(e->qp, &attr, IBV_QP_ACCESS_FLAGS), 0);
    check_connection(e);
}
