/* The calls that ids.h describes. */
#include "ids.h"

#include <arpa/inet.h>

struct rdma_event_channel *channel(void)
{
    static struct rdma_event_channel *made;
    if (!made)
        CHECK(made = rdma_create_event_channel());
    return made;
}

struct sockaddr *at(const char *address, uint16_t port)
{
    static union {
        struct sockaddr any;
        struct sockaddr_in four;
        struct sockaddr_in6 six;
    } slots[2];
    static unsigned turn;
    typeof(*slots) *slot = memset(&slots[turn++ % 2], 0, sizeof *slot);
    bool six = strchr(address, ':');
    slot->any.sa_family = six ? AF_INET6 : AF_INET;
    slot->four.sin_port = htons(port);
    void *field = six ? (void *)&slot->six.sin6_addr : (void *)&slot->four.sin_addr;
    CHECK(inet_pton(slot->any.sa_family, address, field));
    return &slot->any;
}

struct rdma_cm_id *new_id(enum rdma_port_space space)
{
    struct rdma_cm_id *id;
    CHECK(!rdma_create_id(channel(), &id, NULL, space));
    return id;
}

struct rdma_cm_id *listen_at(struct sockaddr *address)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    CHECK(!rdma_bind_addr(id, address));
    CHECK(!rdma_listen(id, 0));
    return id;
}

struct rdma_cm_id *routed_to(enum rdma_port_space space, struct sockaddr *address)
{
    struct rdma_cm_id *id = new_id(space);
    CHECK(!rdma_resolve_addr(id, NULL, address, TIMEOUT_MS));
    next_event(ADDR_RESOLVED, 0);
    CHECK(!rdma_resolve_route(id, TIMEOUT_MS));
    next_event(ROUTE_RESOLVED, 0);
    return id;
}

void equip(struct rdma_cm_id *id, struct ibv_cq *cq)
{
    struct ibv_qp_init_attr shape = {
        .qp_type = id->qp_type, .send_cq = cq, .recv_cq = cq, .cap = {4, 4, 1, 1, 0}};
    CHECK(!rdma_create_qp(id, NULL, &shape));
}

struct rdma_cm_id *requesting(struct sockaddr *address)
{
    struct rdma_cm_id *id = routed_to(RDMA_PS_TCP, address);
    equip(id, NULL);
    struct rdma_conn_param offer = {
        .private_data = "request", .private_data_len = 7, .initiator_depth = 4, .retry_count = 5};
    CHECK(!rdma_connect(id, &offer));
    return id;
}

struct rdma_cm_id *accept_next(struct ibv_cq *cq)
{
    struct rdma_cm_id *id = next_event(CONNECT_REQUEST, 0).event.id;
    equip(id, cq);
    CHECK(!ibv_post_recv(id->qp, &(struct ibv_recv_wr){0}, &(struct ibv_recv_wr *){0}));
    CHECK(!rdma_accept(id, NULL));
    next_event(ESTABLISHED, 0);
    return id;
}

void discard(struct rdma_cm_id *id)
{
    if (id->qp)
        rdma_destroy_qp(id);
    CHECK(!rdma_destroy_id(id));
}

struct heard next_event_at(const char *where, struct rdma_event_channel *from,
                           enum rdma_cm_event_type type, int status)
{
    struct rdma_cm_event *event;
    CHECK(!rdma_get_cm_event(from, &event));
    if (event->event != type || event->status != status)
        fail(where, "got %s with status %d", rdma_event_str(event->event), event->status);
    struct heard heard = {.event = *event};
    if (event->param.conn.private_data_len)
        memcpy(heard.data, event->param.conn.private_data, event->param.conn.private_data_len);
    CHECK(!rdma_ack_cm_event(event));
    return heard;
}
