//! The public starts of libibverbs' objects, from `infiniband/verbs.h`. Pointers are addresses here.

structures! {
    Context = "ibv_context" { _device: usize, ops: Operations, cmd_fd: i32, _async_fd: i32 }
    Operations = "ibv_context_ops" {
        _first: [usize; 11], poll_cq: usize, req_notify_cq: usize, _second: [usize; 12], post_send: usize,
        _third: [usize; 6],
    }
    Cq = "ibv_cq_ex" { context: usize, _first: [usize; 2], handle: u32, _second: [u32; 29], start_poll: usize }
    Qp = "ibv_qp" { context: usize, _first: [usize; 5], _handle: u32, qp_num: u32, _second: [usize; 13] }
    QpEx = "ibv_qp_ex" { qp_base: Qp, _builders: [usize; 20], wr_start: usize, wr_complete: usize }
}
