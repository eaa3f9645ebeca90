/* Short forms of the librdmacm calls that every case here uses. */
#pragma once

#include "verbs.h"

#include <rdma/rdma_cma.h>

#define SERVICE_PORT 7471
#define SERVER at("127.0.0.1", SERVICE_PORT)
#define TIMEOUT_MS 1000
/* For calls that return -1 and set errno. */
#define CHECK_FAILS(call, wanted) (CHECK_EQ(call, -1), CHECK_EQ(errno, wanted))

/* The reasons of the InfiniBand specification. */
enum { NO_SUCH_SERVICE = 8, REFUSED_BY_PROGRAM = 28 };

/* Made on first use. */
struct rdma_event_channel *channel(void);
/* An IPv4 or IPv6 address, valid until the call after next. */
struct sockaddr *at(const char *address, uint16_t port);

struct rdma_cm_id *new_id(enum rdma_port_space space);
struct rdma_cm_id *listen_at(struct sockaddr *address);
/* With its address and its route resolved. */
struct rdma_cm_id *routed_to(enum rdma_port_space space, struct sockaddr *address);
/* Gives it a queue pair, on `cq` if that is not null. */
void equip(struct rdma_cm_id *id, struct ibv_cq *cq);
/* Has sent a request, with the private data "request". */
struct rdma_cm_id *requesting(struct sockaddr *address);
/* Accepts the next request, with one receive posted. */
struct rdma_cm_id *accept_next(struct ibv_cq *cq);
void discard(struct rdma_cm_id *id);

/* An acknowledged event, with its private data. */
struct heard {
    struct rdma_cm_event event;
    char data[256];
};

/* Waits for the next event, which must be as given. */
#define next_event(type, status) next_event_at(HERE, channel(), RDMA_CM_EVENT_##type, status)
struct heard next_event_at(const char *where, struct rdma_event_channel *from,
                           enum rdma_cm_event_type type, int status);
