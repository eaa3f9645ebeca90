//! Misuse that must not compile. The first case compiles, so the others fail only for their own line.

macro_rules! cases {
    ($($name:ident $attributes:literal: $body:literal)*) => {$(
        #[doc = concat!(
            "```", $attributes, "\n",
            "use umlx5::*;\n",
            "fn case(domain: Domain, qp: QueuePair, pool: FmrPool, mut buffer: Buffer,\n",
            "    region: Region, mapping: Mapping, window: Window, mut done: Completion) {\n",
            $body, "\n}\n```"
        )]
        mod $name {}
    )*};
}

cases! {
    right_use "": "buffer[0] = 1; let _ = qp.post(0, Op::send(buffer));"
    touching_a_posted_buffer "compile_fail,E0382": "let _ = qp.receive(0, buffer); buffer[0] = 1;"
    reading_a_sent_buffer "compile_fail,E0382": "let _ = qp.post(0, Op::send(buffer)); buffer[0];"
    keeping_a_reference "compile_fail,E0505":
        "let bytes = &buffer[..]; let _ = qp.receive(0, buffer); bytes[0];"
    lending_borrowed_bytes "compile_fail,E0277": "let _ = qp.receive(0, &mut [0_u8; 8][..]);"
    reading_into_inline_bytes "compile_fail,E0277": "let _ = Op::read(&[0_u8; 8], region.remote());"
    registering_borrowed_bytes "compile_fail,E0277":
        "let _ = domain.register(&mut [0_u8; 8][..], Access::WRITE);"
    touching_a_registered_buffer "compile_fail,E0382":
        "let _ = domain.register(buffer, Access::WRITE); buffer[0] = 1;"
    seeing_a_region_as_bytes "compile_fail,E0308": "let _: &[u8] = &region;"
    keeping_a_word "compile_fail,E0505":
        "let word = region.word(0); let _ = region.deregister(); word.as_ptr();"
    cloning_a_buffer "compile_fail,E0277": "let _ = <Buffer as Clone>::clone(&buffer);"
    touching_a_mapped_buffer "compile_fail,E0382":
        "let _ = qp.map(buffer, Access::WRITE); buffer[0] = 1;"
    touching_a_buffer_under_an_fmr "compile_fail,E0382": "let _ = pool.map(buffer); buffer[0] = 1;"
    invalidating_twice "compile_fail,E0382":
        "let _ = qp.invalidate(0, mapping); let _ = qp.invalidate(1, mapping);"
    forging_an_invalidation "compile_fail,E0616": "done.note = done.note;"
    using_a_window_in_flight "compile_fail,E0382": "let _ = qp.unbind(0, window); window.remote();"
    outliving_a_queue_pair "compile_fail,E0505": "let batch = qp.batch(); drop(qp);"
    exposing_the_process "compile_fail,E0133": "let _ = domain.register_dma(Access::WRITE);"
    paging_the_process "compile_fail,E0133": "let _ = domain.register_implicit(Access::WRITE);"
}
