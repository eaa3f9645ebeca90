//! One test for each C case in each setting. The groups are the files in `cases/`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use xtask::{cc, job};

use crate::sandbox::Sandbox;

pub(crate) static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cases");
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stock/cases");
    cc::sources_in(&folder).and_then(|sources| cc::compile_cases(&sources, &program)).unwrap();
    program
});

fn run_case(sandbox: &Sandbox, name: &str) -> Result<()> {
    let outcome = job::run(sandbox.command(sandbox.import(&PROGRAM)?).arg(name))?;
    ensure!(outcome.stdout == format!("{name} passed\n"), "unexpected output from {outcome}");
    Ok(())
}

macro_rules! cases {
    ($($group:ident in $settings:tt { $($case:ident)+ })+) => {
        $(mod $group {
            use super::*;
            $(in_settings!($case, $settings, |sandbox| run_case(sandbox, stringify!($case)));)+
        })+
        const NAMES: &[&str] = &[$($(stringify!($case)),+),+];
    };
}

cases! {
    setting in [no_process_vm] {
        process_vm_is_denied
    }
    transfer in all {
        sends_of_every_size
        writes_of_every_size
        reads_of_every_size
        huge_messages
        zero_length_requests
        immediate_data
        inline_data
        gather_and_scatter_lists
        extended_calls
        fence_waits_for_reads
        unsignalled_requests
        queue_that_signals_all
        region_with_its_own_io_address
    }
    large in [normal, one_core, no_process_vm] {
        large_writes
        large_writes_from_a_closed_process
        large_writes_with_immediate_data
        large_writes_with_immediate_data_from_a_closed_process
        large_reads
        large_reads_from_a_closed_process
        large_sends
        large_sends_from_a_closed_process
        deregistering_under_large_reads
    }
    large_and_stopped in [normal, one_core] {
        large_writes_to_a_target_that_stops
        large_reads_from_a_target_that_stops
    }
    unreliable in all {
        datagrams_of_every_size
        datagrams_that_nobody_wants_are_dropped
        a_datagram_outlives_its_sender
        datagrams_leave_before_their_queue_pair_is_destroyed
        a_stopped_receiver_holds_no_datagram_up
        a_failed_datagram_stops_only_the_send_queue
        multicast_reaches_each_member_once
        unreliable_connections_carry_sends_and_writes
        unreliable_connections_drop_in_silence
    }
    sharing in all {
        queue_pairs_share_receives
        shared_queue_reports_its_limit_and_a_last_wqe
        one_xrc_connection_reaches_every_process_of_a_domain
        xrc_keeps_domains_apart
    }
    tuning in all {
        send_queue_drains_and_resumes
        resizing_keeps_completions_in_order
        moderation_waits_for_a_count_or_a_period
        timestamps_tell_when_a_completion_was_written
        atomics_from_both_sides_add_up
    }
    devx in all {
        devx_queues_receive_and_raise_events
        devx_events_wait_for_a_slow_reader
        devx_refuses_bad_mailboxes
        devx_key_of_fixed_pieces
        devx_target_counts_wrong_keys_and_drains
        devx_names_only_its_own_objects
        devx_survives_the_unmapping_of_its_queues
    }
    queues in all {
        counters_wrap
        many_queue_pairs
        threads_with_a_queue_pair_each
        threads_sharing_a_queue_pair
        loopback_to_the_same_queue_pair
        loopback_in_one_context
        loopback_between_contexts
        program_rings_its_own_doorbell
    }
    events in all {
        armed_queue_wakes_a_sleeper
        program_arms_its_own_queue
        first_write_establishes_a_connection
        one_event_for_each_arming
        solicited_events
        errors_count_as_solicited
        destroying_a_queue_discards_unread_events
        responder_hears_of_an_access_error
        destroying_a_queue_pair_discards_unread_events
        completion_queue_overrun
    }
    retry in all {
        send_waits_for_a_receive
        write_with_immediate_waits_for_a_receive
        receiver_never_ready
        peer_becomes_ready_late
        wrong_queue_pair_number
        wrong_lid
        wrong_sequence_number
        peer_never_ready
        peer_in_error
        peer_destroyed
        error_flushes_what_follows
        error_flushes_extended_calls
        error_state_flushes_sends
        error_state_flushes_receives
        reset_and_reuse_after_an_error
        reset_forgets_queued_requests
    }
    states in all {
        every_state_change
        missing_and_surplus_attributes
        attributes_out_of_range
        query_returns_what_was_set
        rights_change_on_a_live_queue_pair
    }
    keys in all {
        wrong_tag
        unknown_key
        wrong_domain
        before_the_start
        past_the_end
        address_that_wraps
        missing_right
        deregistered
        long_write_past_the_end
        old_key_after_registering_again
        key_of_another_process
        queue_pair_without_the_right
        receive_buffer_too_short
    }
    objects in all {
        registering_unmapped_memory
        registering_past_the_end_of_a_file
        registering_read_only_memory
        registering_an_impossible_range
        registering_with_bad_flags
        regions_of_every_size
        many_regions
        completion_queue_limits
        queue_pair_limits
        port_limits
        message_longer_than_the_port_allows
        domain_in_use
        completion_queue_in_use
        closing_with_live_objects
    }
    registration in [normal, second_rdma_core] {
        regions_held_for_a_command
        capabilities_are_reported_and_enforced
        reregistering_rights_domain_and_memory
        reregistering_past_what_the_key_holds
        reregistering_memory_that_was_mapped_again
    }
    paging in all {
        paging_on_both_sides
        paging_the_whole_process
        paging_follows_the_mapping
        prefetching
    }
    indirect in all {
        window_of_type_1
        window_of_type_2
        key_with_a_list
        key_with_interleaved_pieces
        key_configured_with_a_list
        key_configured_with_interleaved_pieces
        list_longer_than_its_key
    }
    dynamic in all {
        dc_moves_every_size
        one_initiator_reaches_many_targets
        many_initiators_share_a_target
        refusals_fail_the_initiator_alone
        destroyed_target_takes_nothing
    }
    offloads in all {
        card_copies_memory
        raw_requests
        small_messages_travel_in_completions
        fetched_words_travel_in_completions
    }
    signatures in all {
        fields_have_their_known_values
        every_pair_of_domains_in_every_direction
        the_first_bad_field_is_reported
        a_field_may_come_in_parts_and_be_copied
        pipelining_stops_before_the_reply
    }
    ordering in all {
        completed_write_is_in_memory
        send_arrives_after_earlier_writes
        flag_lands_after_earlier_writes
        read_sees_earlier_writes
        target_makes_no_call
        private_memory_stays_private_across_fork
        connection_outlives_a_spawned_program
    }
    // Only `process_vm_writev` and its twin can reach a stopped process.
    stopped in [normal, one_core, second_rdma_core] {
        target_stopped_before_any_request
        sleeping_target_stopped_in_mid_stream
        polling_target_stopped_in_mid_stream
    }
    revocation in all {
        deregistering_under_a_hammering_peer
        deregistering_under_a_stopped_peer
        destroying_under_a_hammering_peer
        destroying_under_a_stopped_peer
        destroying_with_reads_in_flight
    }
    unmapping in all {
        munmap_leaving_a_hole
        munmap_and_a_new_mapping
        munmap_through_syscall
        mapping_over_the_region
        mremap_out_of_the_region
        mremap_over_the_region
        mremap_shrinking_the_region
        discarded_pages
        freeing_a_big_block
        heap_trimming
        freeing_a_small_block_keeps_its_key
        mprotect_after_registration
    }
    discovery in [normal] {
        relative_paths_lead_in_and_out
        listings_show_the_device
        tree_walks_show_the_device
        the_interface_has_an_address
    }
    counters in [normal, no_process_vm] {
        counters_count_words_and_packets
    }
    processes in [normal, second_rdma_core] {
        threads_open_and_close_devices
        children_of_a_busy_parent_open_their_own_device
        an_inherited_device_gives_only_answers_and_memory
        connection_outlives_every_way_to_run_a_command
        fork_safety_is_asked_for
        exec_leaves_nothing_open
        closing_unknown_descriptors
        closing_ranges_of_unknown_descriptors
        closing_unknown_descriptors_through_syscall
        duplicating_over_unknown_descriptors
        closing_every_descriptor_and_starting_again
    }
    death in all {
        peer_killed_during_sends
        peer_killed_during_writes
        peer_killed_during_reads
        peer_killed_while_opening_and_closing
    }
}

#[test]
fn unmapping_devx_queues_is_a_hidden_bug() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let mut command = sandbox.command(sandbox.import(&PROGRAM)?);
    let outcome = job::run(command.arg("devx_survives_the_unmapping_of_its_queues"))?;
    let mut bugs = outcome.stderr.lines().filter(|line| line.contains("]: bug: queue pair"));
    ensure!(bugs.any(|line| line.contains("were unmapped with its queues in them")), "{outcome}");
    Ok(())
}

#[test]
fn every_case_has_a_test() -> Result<()> {
    let listing = job::run(Command::new(&*PROGRAM).arg("--list"))?.stdout;
    let mut written: Vec<_> = listing.lines().collect();
    let mut tested = NAMES.to_vec();
    written.sort_unstable();
    tested.sort_unstable();
    assert_eq!(written, tested);
    Ok(())
}

in_settings!(libraries_come_from_the_prefix, [second_rdma_core], |sandbox| {
    let libraries = job::run(sandbox.outside("ldd").arg(sandbox.import(&PROGRAM)?))?.stdout;
    for name in ["libibverbs.so.1", "libmlx5.so.1"] {
        let path = sandbox.rdma_core().unwrap().join("lib").join(name);
        assert!(libraries.contains(path.to_str().unwrap()), "{libraries}");
    }
    Ok(())
});
