/* Short forms of the verbs that every case uses: regions, endpoints, requests, completions. */
#pragma once

#include "harness.h"

#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>

/* The macros below list their defaults first and let the caller's fields override them. */
#pragma GCC diagnostic ignored "-Woverride-init"

#define PORT 1
#define QKEY 0x11223344
#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)
#define FULL_ACCESS (IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS)

/* Opened by the harness before the case starts. */
extern struct ibv_pd *default_pd;

/* Opens mlx5_0 afresh and allocates a protection domain on it. */
struct ibv_pd *open_domain(void);
void close_domain(struct ibv_pd *pd);
struct ibv_device_attr device_attributes(void);
struct ibv_port_attr port_attributes(void);

/* ---- Regions ---- */

struct region {
    uint8_t *bytes;
    size_t length;
    struct ibv_mr *mr;
    struct ibv_sge peer; /* The peer's counterpart, once shared. */
};

struct region region_over(struct ibv_pd *pd, void *bytes, size_t length, unsigned access);
/* Blank `malloc` memory with every right. */
struct region new_region(size_t length);
void free_region(struct region *region);
/* Trades addresses and keys with the peer. */
struct region shared(struct region region);

/* A piece of a region: for our own requests, for loopback, and of the peer's counterpart. */
struct ibv_sge local(const struct region *region, size_t offset, size_t length);
struct ibv_sge exposed(const struct region *region, size_t offset);
struct ibv_sge remote(const struct region *region, size_t offset);
struct ibv_sge whole(const struct region *region);

/* ---- Endpoints ---- */

struct options {
    enum ibv_qp_type type;
    struct ibv_srq *srq;
    struct ibv_xrcd *xrcd;
    struct mlx5dv_qp_init_attr *dv; /* Read only while the endpoint is made. */
    struct ibv_pd *pd;
    struct ibv_cq *cq; /* Without one, the endpoint makes its own. */
    unsigned depth, max_sge, max_inline, access;
    uint8_t timeout, retry_count, rnr_retry;
    bool signal_all;
    bool extended; /* Post with ibv_wr_* and poll with ibv_start_poll. */
};

#define OPTIONS(...)                                                                               \
    ((struct options){.type = IBV_QPT_RC, .pd = default_pd, .depth = 128, .max_sge = 1,            \
                      .access = REMOTE_ACCESS,                                                     \
                      .timeout = 14, .retry_count = 7, .rnr_retry = 7, __VA_ARGS__})
/* Options for a case that waits for the retries to run out. */
#define IMPATIENT .timeout = 12, .retry_count = 2

struct address {
    uint32_t lid, qpn, psn;
    /* It counts only on Ethernet, where the LID is zero. */
    union ibv_gid gid;
};

struct destination {
    struct ibv_ah *ah;
    uint32_t qpn;
    uint64_t key; /* A Q_Key, or the access key of a DC target. */
};

struct endpoint {
    struct options options;
    struct ibv_qp *qp;
    struct ibv_cq *cq;
    struct ibv_cq_ex *cq_ex;
    struct address address, peer;
    struct destination usual_way; /* For a DC request that names none. */
};

/* In the reset state. */
#define new_endpoint(...) create_endpoint(OPTIONS(__VA_ARGS__))
/* Ready to send to the peer's endpoint, which is ready too. */
#define connected(...) connect_to_peer(new_endpoint(__VA_ARGS__))

struct endpoint *create_endpoint(struct options options);
void free_endpoint(struct endpoint *e);
/* Trades addresses with the peer, leaving its own in `e->peer`. */
void meet_peer(struct endpoint *e);
struct endpoint *connect_to_peer(struct endpoint *e);
/* Connects two endpoints of this process, which may be the same one. */
void connect_locally(struct endpoint *a, struct endpoint *b);

/* Sets every attribute, and returns the mask of those that entering `state` requires. */
int attributes_for(const struct endpoint *e, enum ibv_qp_state state, struct ibv_qp_attr *attr);
void move_to(struct endpoint *e, enum ibv_qp_state state);
/* From reset through each state up to `state`. */
void bring_up_to(struct endpoint *e, enum ibv_qp_state state);
enum ibv_qp_state state_of(const struct endpoint *e);

/* ---- Requests and completions ---- */

#define SEND IBV_WR_SEND
#define WRITE IBV_WR_RDMA_WRITE
#define READ IBV_WR_RDMA_READ

struct request {
    enum ibv_wr_opcode op;
    struct ibv_sge local, remote;
    struct ibv_sge *list; /* With `count`, in place of `local`. */
    int count;
    struct destination to; /* For a datagram, or for DC. */
    uint32_t srq;          /* For XRC. */
    uint64_t id;
    uint32_t immediate;
    unsigned flags;
    bool unsignalled;
};

#define REQUEST(opcode, ...) ((struct request){.op = opcode, __VA_ARGS__})
#define post(e, ...) post_batch(e, &REQUEST(__VA_ARGS__), 1)
/* Posts one request and returns its completion, which must have `status`. */
#define complete(e, status, ...) (post(e, __VA_ARGS__), expect(e, status))
#define perform(e, ...) complete(e, IBV_WC_SUCCESS, __VA_ARGS__)
/* Returns the next completion, which must have `status`. */
#define expect(e, status) expect_at(HERE, e, status)
#define expect_success(e) expect(e, IBV_WC_SUCCESS)
#define expect_nothing(e) (linger(), CHECK(!poll_once(e, &(struct ibv_wc){0})))
#define next_completion(e) next_completion_at(HERE, e)
/* Consumes the next asynchronous event, which must be of `type` and about the given queue. */
#define expect_event(type, object) expect_event_at(HERE, type, object)

/* Posts with one doorbell. */
void post_batch(struct endpoint *e, struct request *requests, size_t count);
void post_receive(struct endpoint *e, uint64_t id, struct ibv_sge buffer);
void post_receive_list(struct endpoint *e, uint64_t id, struct ibv_sge *list, int count);
bool poll_once(struct endpoint *e, struct ibv_wc *wc);
struct ibv_wc next_completion_at(const char *where, struct endpoint *e);
struct ibv_wc expect_at(const char *where, struct endpoint *e, enum ibv_wc_status status);
void expect_event_at(const char *where, enum ibv_event_type type, void *object);
bool readable(int fd);

/* Whether this process holds the bytes that the parent's `op` moves. */
bool is_source(enum ibv_wr_opcode op);
/* Both sides call this to have the parent's `op` move one piece of a shared region. */
void move_piece(struct endpoint *e, enum ibv_wr_opcode op, struct ibv_sge mine,
                struct ibv_sge theirs);
/* Both sides call this to prove that a connection carries sends, writes and reads. */
void check_connection(struct endpoint *e);
