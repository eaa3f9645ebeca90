/* Making connections and losing them. The parent asks, and the child listens. */
#include "rdmacm/ids.h"

#include <infiniband/ib.h>
#include <stdio.h>
#include <unistd.h>

SOLO_CASE(parameters_reach_the_other_end)
{
    listen_at(at("::", SERVICE_PORT));
    struct rdma_cm_id *client = requesting(at("::1", SERVICE_PORT));
    struct heard request = next_event(CONNECT_REQUEST, 0);
    struct rdma_cm_id *server = request.event.id;
    CHECK(!strcmp(request.data, "request"));
    CHECK_EQ(request.event.param.conn.private_data_len, 56);
    CHECK_EQ(request.event.param.conn.responder_resources, 4);
    CHECK(!strcmp(ibv_get_device_name(server->verbs->device), "mlx5_0"));
    size_t size = sizeof(struct sockaddr_in6);
    CHECK(!memcmp(rdma_get_peer_addr(server), rdma_get_local_addr(client), size));
    CHECK(!memcmp(rdma_get_local_addr(server), at("::1", SERVICE_PORT), size));

    equip(server, NULL);
    uint8_t timeout = 21;
    CHECK(!rdma_set_option(server, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
    struct rdma_conn_param reply = {
        .private_data = "reply", .private_data_len = 5, .responder_resources = 2};
    CHECK(!rdma_accept(server, &reply));
    CHECK(!strcmp(next_event(ESTABLISHED, 0).data, "reply"));
    CHECK(next_event(ESTABLISHED, 0).event.id == server);
    CHECK_FAILS(rdma_notify(server, IBV_EVENT_COMM_EST), EISCONN);

    struct ibv_qp_attr near, far;
    CHECK(!ibv_query_qp(client->qp, &near, 0, &(struct ibv_qp_init_attr){0}));
    CHECK(!ibv_query_qp(server->qp, &far, 0, &(struct ibv_qp_init_attr){0}));
    CHECK(near.sq_psn == far.rq_psn && near.rq_psn == far.sq_psn);
    CHECK(near.max_rd_atomic == 2 && far.retry_cnt == 5 && far.timeout == timeout);
}

SOLO_CASE(connecting_by_gid)
{
    struct sockaddr_ib address = {
        .sib_family = AF_IB,
        .sib_sid = htobe64(RDMA_IB_IP_PS_TCP | SERVICE_PORT),
        .sib_sid_mask = ~0ull,
    };
    listen_at((struct sockaddr *)&address);
    CHECK(!ibv_query_gid(default_pd->context, PORT, 0, (union ibv_gid *)&address.sib_addr));
    requesting((struct sockaddr *)&address);
    struct heard request = next_event(CONNECT_REQUEST, 0);
    CHECK(!strcmp(request.data, "request") && request.event.param.conn.private_data_len == 92);
    CHECK_EQ(rdma_get_peer_addr(request.event.id)->sa_family, AF_IB);
}

SOLO_CASE(connecting_to_nobody)
{
    requesting(SERVER);
    next_event(REJECTED, NO_SUCH_SERVICE);

    enum { UNSUPPORTED = 1 };
    CHECK(!rdma_connect(routed_to(RDMA_PS_UDP, SERVER), &(struct rdma_conn_param){0}));
    next_event(UNREACHABLE, UNSUPPORTED);

    CHECK(!rdma_resolve_addr(new_id(RDMA_PS_TCP), NULL, at("192.0.2.1", 1), TIMEOUT_MS));
    next_event(ADDR_ERROR, -ENODEV);

    struct rdma_conn_param wordy = {.private_data = (char[57]){0}, .private_data_len = 57};
    CHECK_FAILS(rdma_connect(routed_to(RDMA_PS_TCP, SERVER), &wordy), EINVAL);
}

/* The child exits as soon as it has rejected. */
CASE(a_rejection_outlives_its_sender)
{
    if (parent) {
        barrier();
        requesting(SERVER);
        CHECK(!strcmp(next_event(REJECTED, REFUSED_BY_PROGRAM).data, "no room"));
        puts("a_rejection_outlives_its_sender passed");
        exit(0);
    }
    listen_at(SERVER);
    barrier();
    CHECK(!rdma_reject(next_event(CONNECT_REQUEST, 0).event.id, "no room", 7));
    _exit(0);
}

CASE(killed_listener)
{
    bool is_first = true;
    if (!parent) {
        hear(&is_first, sizeof is_first);
        listen_at(SERVER);
        barrier();
        accept_next(NULL);
        while (is_first)
            pause();
        return;
    }
    tell(&is_first, sizeof is_first);
    barrier();
    struct rdma_cm_id *established = requesting(SERVER);
    next_event(ESTABLISHED, 0);
    struct rdma_cm_id *unanswered = requesting(SERVER);
    struct rdma_event_channel *other = rdma_create_event_channel();
    CHECK(!rdma_migrate_id(unanswered, other));

    kill_peer();
    next_event_at(HERE, other, RDMA_CM_EVENT_REJECTED, REFUSED_BY_PROGRAM);
    next_event(DISCONNECTED, 0);
    CHECK(!rdma_disconnect(established));
    next_event(TIMEWAIT_EXIT, 0);
    requesting(SERVER);
    next_event(REJECTED, NO_SUCH_SERVICE);

    replace_peer();
    tell(&(bool){false}, sizeof is_first);
    barrier();
    requesting(SERVER);
    next_event(ESTABLISHED, 0);
}
