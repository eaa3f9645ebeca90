//! Opening a device, and looking at it.

use umlx5::cache::{Profile, Tuning};
use umlx5::*;

use crate::rig::{End, Rig, real_card};

#[test]
fn everything_can_cross_threads() {
    fn check<T: Send + Sync>() {}
    check::<(Device, Domain, Buffer, Region, Window, AddressSpace, QueuePair, CompletionQueue)>();
    check::<(Completion, Mapping, FmrPool, FmrMapping, Rejected<Memory>)>();
    check::<(SharedReceiveQueue, XrcDomain, XrcTarget, AddressHandle, Events)>();
}

#[test]
fn a_fabric_keeps_its_card() {
    let fabric = tempfile::tempdir().unwrap();
    let options = Device::options().fabric(fabric.path());
    let first = options.clone().card("Connect-IB").capability("atomic", 0).open().unwrap();
    let capabilities = first.capabilities();
    assert!(!capabilities.fmr && !capabilities.atomics && capabilities.fast_registration);
    assert_eq!(options.open().unwrap().capabilities(), capabilities);
    let other = options.card("connectx-5").open().unwrap_err();
    assert!(other.to_string().contains("card=connect-ib"), "{other}");
}

#[test]
fn a_message_crosses_from_one_card_to_another() {
    let fabric = tempfile::tempdir().unwrap();
    let options = Device::options().fabric(fabric.path()).devices(2);
    let domains = [0, 1].map(|card| options.clone().device(card).open().unwrap().domain().unwrap());
    let [near, far] = domains.each_ref().map(|domain| End::new(domain, &QueuePairOptions::new()));
    assert_eq!([near.qp.address().lid, far.qp.address().lid], [1, 2]);
    near.qp.connect(far.qp.address()).unwrap();
    far.qp.connect(near.qp.address()).unwrap();
    far.qp.receive(0, Buffer::from(vec![0; 2])).unwrap();
    near.run(Op::send(b"hi"));
    assert_eq!(Vec::from(far.done().into_buffer().unwrap()), b"hi");
    let traffic = domains.each_ref().map(|domain| domain.device().traffic().unwrap());
    let counts =
        traffic.map(|it| [it.sent_packets, it.sent_bytes, it.received_packets, it.received_bytes]);
    assert_eq!(counts, [[1, 2, 0, 0], [0, 0, 1, 2]]);
    let missing = options.device(2).open().unwrap_err();
    assert!(missing.to_string().contains("no card 2"), "{missing}");
}

#[test]
fn a_device_says_what_it_is() {
    let rig = Rig::with(Device::options().card("connect-ib"));
    let (device, end) = (rig.near.device(), End::new(&rig.near, &QueuePairOptions::new()));
    let (hardware, port) = (device.hardware().unwrap(), device.port().unwrap());
    assert_eq!((hardware.pci_device, hardware.firmware), (0x1011, [10, 16, 1200]));
    assert_eq!((port.active, port.lid, port.mtu), (true, end.qp.address().lid, 4096));
    assert_eq!(port.gid[..2], [0xfe, 0x80]);
    assert_eq!(device.capabilities().device_memory, 0);
    refused!(rig.near.device_memory(8, Access::READ), Error::Unsupported("device memory"));
}

#[test]
fn device_memory_serves_both_ends_until_its_last_slice_goes() {
    let rig = Rig::new();
    let (all, (near, far)) = (rig.near.device().capabilities().device_memory, rig.connect());
    let memory = rig.near.device_memory(all, Access::all()).unwrap();
    refused!(rig.near.device_memory(64, Access::READ), Error::Driver(_), "device memory");
    memory.write(100, b"hello");
    assert_eq!(far.read(&[memory.remote().slice(99..105)]), b"\0hello");
    far.run(Op::fetch_add(Buffer::from(vec![0; 8]), memory.slice(8..).remote(), 5));
    assert_eq!(memory.word(8).load(std::sync::atomic::Ordering::Acquire), 5);

    let (part, remote) = (memory.slice(100..105), memory.remote());
    drop(memory);
    far.qp.receive(0, Buffer::from(vec![0; 5])).unwrap();
    near.run(Op::send(part));
    assert_eq!(&far.done().into_buffer().unwrap()[..], b"hello");
    assert!(rig.peer_reads(remote).is_err());
    rig.near.device_memory(all, Access::READ).unwrap();
    refused!(rig.near.device_memory(0, Access::READ), Error::Empty);
    refused!(rig.near.device_memory(usize::MAX, Access::READ), Error::Limit { .. });
}

#[test]
fn a_wrong_choice_names_the_right_ones() {
    let fabric = tempfile::tempdir().unwrap();
    let options = || Device::options().fabric(fabric.path());
    for (options, hint) in [
        (options().card("cx9"), "connectx-7"),
        (options().devices(9), "from 1 to 8"),
        (options().capability("odp", 1), "log_max_msg"),
        (options().capability("log_max_msg", 300), "from 8 to 30"),
    ] {
        let error = options.open().unwrap_err();
        assert!(matches!(error, Error::Open(_)) && error.to_string().contains(hint), "{error}");
    }
    assert_eq!(fabric.path().read_dir().unwrap().count(), 0);
}

#[test]
fn the_key_cache_is_reported_and_tuned() {
    let fabric = tempfile::tempdir().unwrap();
    let options = Device::options().fabric(fabric.path());
    let device = options.clone().cache_profile(Profile::Empty).open().unwrap();
    let first = |device: &Device| device.cache_report()[0];
    device.tune_cache(2, Tuning { size: Some(3), ..Tuning::default() }).unwrap();
    let _region = device.domain().unwrap().register(vec![0; 10], Access::READ).unwrap();
    let before = first(&device);
    assert_eq!((before.order, before.size, before.cur, before.miss), (2, 3, 2, 0));

    let impossible = device.tune_cache(2, Tuning { limit: Some(4), ..Tuning::default() });
    refused!(impossible, Error::Driver(_), "3, cannot be below its limit, 4");
    assert_eq!(first(&device), before);
    assert_eq!(first(&options.cache_profile(Profile::Small).open().unwrap()).limit, 8);
}

#[test]
fn what_the_card_lacks_is_refused() {
    let lacking = ["atomic", "pg", "fast_reg", "fmr"].iter();
    let options = lacking.fold(Device::options(), |options, name| options.capability(*name, 0));
    let rig = Rig::with(options.capability("umr_indirect_mkey_disabled", 1));
    let (domain, (near, _far)) = (&rig.near, rig.connect());
    rejected!(domain.register(vec![0; 8], Access::ATOMIC), Error::Unsupported(_));
    let paged = domain.register(vec![0; 8], RegionOptions::default().on_demand());
    rejected!(paged, Error::Driver(_), "on demand");
    refused!(domain.window(WindowKind::Type1), Error::Unsupported(_));
    refused!(domain.fmr_pool(FmrPoolOptions::new(1, 1, Access::READ)), Error::Unsupported(_));
    let pooled = QueuePairOptions::new().sends(2).receives(0).fast_pool(1, 1);
    refused!(domain.queue_pair(&near.cq, &pooled), Error::Unsupported(_));
    let word = Remote { length: 8, ..Remote::default() };
    rejected!(near.qp.post(0, Op::fetch_add(rig.filled(8, 0), word, 1)), Error::Unsupported(_));
}

#[test]
fn impossible_queues_are_refused() {
    let rig = Rig::new();
    let (device, options) = (rig.near.device(), QueuePairOptions::new);
    refused!(device.completion_queue(usize::MAX), Error::Limit { .. });
    let cq = device.completion_queue(256).unwrap();
    let make = |options: QueuePairOptions| rig.near.queue_pair(&cq, &options);
    refused!(make(options().sends(usize::MAX)), Error::Limit { limit: 8192, .. });
    refused!(make(options().receives(usize::MAX)), Error::Limit { limit: 32768, .. });
    refused!(make(options().pieces(33)), Error::Limit { limit: 32, .. });
    refused!(make(options().inline(973)), Error::Limit { limit: 972, .. });
    refused!(make(options().receiver_retries(7)), Error::Limit { limit: 6, .. });
    refused!(make(options().fast_pool(1, usize::MAX)), Error::Limit { .. });
    refused!(make(options().mtu(1500)), Error::Invalid(_));
    refused!(make(options().timeout(std::time::Duration::MAX, 1)), Error::Invalid(_));
    refused!(rig.far.queue_pair(&cq, &options()), Error::Invalid(_));

    // The completion queue must have room for all that could be outstanding.
    refused!(make(options().receives(129)), Error::Limit { value: 257, limit: 256, .. });
    let filling = make(options()).unwrap();
    refused!(make(options().sends(2)), Error::Limit { .. });
    drop(filling);
    make(options()).unwrap();
}

#[test]
fn an_address_survives_being_text() {
    let rig = Rig::new();
    let end = End::new(&rig.near, &QueuePairOptions::new());
    let address = end.qp.address();
    assert_eq!(format!(" {address}\0\n").to_uppercase().parse::<Address>().unwrap(), address);
    for text in [String::new(), format!("{address}:0"), format!("0{address}"), "é".repeat(51)] {
        refused!(text.parse::<Address>(), Error::Address(_));
    }
    refused!(end.qp.connect(Address { queue_pair: 1 << 24, ..address }), Error::Limit { .. });
    assert_eq!(end.qp.peer().unwrap(), None);
    end.qp.connect(address).unwrap();
    assert_eq!(end.qp.peer().unwrap().unwrap().queue_pair, address.queue_pair);
    refused!(end.qp.connect(address), Error::Invalid(_));
}

#[test]
fn a_real_card_refuses_what_is_the_kernels() {
    let rig = Rig::new();
    let (domain, device, (end, _far)) = (&rig.near, rig.near.device(), rig.connect());
    // SAFETY: it lets peers do nothing, and no slice is made of it.
    #[allow(unsafe_code)]
    let dma = unsafe { domain.register_dma(Access::NONE) };
    for outcome in [
        dma.map(drop),
        domain.fmr_pool(FmrPoolOptions::new(1, 1, Access::READ)).map(drop),
        domain.device_memory(8, Access::READ).map(drop),
        device.listen("127.0.0.1:0").map(drop),
        device.xrc_domain().map(drop),
        device.traffic().map(drop),
        device.clock().map(drop),
        end.qp.drain(),
    ] {
        match real_card() {
            Some(_) => refused!(outcome, Error::Unsupported(_)),
            None => outcome.unwrap(),
        }
    }
    let paged = domain.register(vec![0; 8], RegionOptions::default().on_demand());
    assert_eq!(paged.is_err_and(|it| it.to_string().contains("on demand")), real_card().is_some());
}

#[test]
fn devices_go_by_name() {
    let names = Device::names();
    assert_eq!(names.last().unwrap(), "software");
    assert!(real_card().iter().all(|name| names.contains(name)), "{names:?}");
    refused!(Device::options().name("mlx5_none").open(), Error::Open(_), "rdma-core");
    refused!(Device::options().name("mlx5_0").card("connectx-5").open(), Error::Invalid(_));
}

#[test]
fn a_second_domain_keeps_its_keys_to_itself() {
    let rig = Rig::new();
    let other = rig.near.device().domain().unwrap();
    let region = other.register(vec![7; 4], Access::READ).unwrap();
    denied!(rig.peer_reads(region.remote()), soft::KeyFault::Domain { .. });
    let [near, far] = [&other, &rig.far].map(|domain| End::new(domain, &QueuePairOptions::new()));
    near.qp.connect(far.qp.address()).unwrap();
    far.qp.connect(near.qp.address()).unwrap();
    assert_eq!(far.read(&[region.remote()]), [7; 4]);
}
