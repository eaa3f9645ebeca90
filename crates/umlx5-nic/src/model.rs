//! Which card a fabric has: a model, and capabilities that differ from it.

use std::net::IpAddr;

use umlx5_fabric::Settings;
use umlx5_hw::caps::{HcaCaps, HostCaps, PagedOperations, PagingCaps, Port, PortContext};
use umlx5_wire::roce;

use crate::{AddressError, Interface};

const MODEL_SETTING: &str = "card";
const DEVICES_SETTING: &str = "devices";
const ROCE_SETTING: &str = "roce";
/// The first card's node GUID: locally administered, and spelling "umlx5".
const GUID: u64 = 0x0275_6d6c_7835_0000;

/// What a card can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// What the firmware of a real card would report.
    pub general: HcaCaps,
    /// The rest.
    pub host: HostCaps,
}

impl Capabilities {
    /// Those of the same card with its port on `interface`, if there is one.
    #[must_use]
    pub fn on(self, interface: Option<&Interface>) -> Self {
        interface.map_or(self, |interface| Self {
            general: self.general.with_ethernet(true).with_roce(true),
            host: self
                .host
                .with_roce_gid(roce::gid_of(interface.address))
                .with_roce_mtu(interface.mtu),
        })
    }

    /// Which operations may use on-demand keys: all that each transport has.
    pub(crate) fn paging(&self) -> PagingCaps {
        let paged = self.general.pg();
        let datagram =
            PagedOperations::new().with_send(paged).with_receive(paged).with_srq_receive(paged);
        let reliable =
            datagram.with_write(paged).with_read(paged).with_atomic(paged && self.general.atomic());
        let shared = reliable.with_receive(false);
        let caps = PagingCaps::new().with_ud(datagram).with_uc(datagram.with_write(paged));
        let caps = caps.with_rc(reliable).with_xrc(shared);
        if self.general.dct() { caps.with_dc(shared) } else { caps }
    }

    /// The one port of the fabric's card `device`, which is always up.
    pub fn port(&self, device: u8) -> Port {
        // Cards on different hosts tell each other apart by their GUIDs.
        let address = u128::from_be_bytes(self.host.roce_gid());
        let folded = [0, 32, 64, 96].iter().fold(0, |all, shift| all ^ address >> shift);
        let context = port_context(device, u64::try_from(folded & 0xffff_ffff).unwrap_or(0) << 16);
        Port::new(context, &self.general, &self.host)
    }
}

/// A card that can be chosen by name.
pub struct Model {
    /// The name.
    pub name: &'static str,
    adjust: fn(Capabilities) -> Capabilities,
}

/// The models. The first is the default.
pub const MODELS: &[Model] = &[
    Model { name: "connectx-7", adjust: |caps| identify(caps, 0x1021, (28, 39, 1002)) },
    Model {
        name: "connectx-5",
        adjust: |caps| {
            let general = caps.general.with_dma_mmo_qp(false);
            identify(Capabilities { general, ..caps }, 0x1017, (16, 35, 3006))
        },
    },
    Model {
        name: "connect-ib",
        adjust: |caps| {
            let general =
                caps.general.with_umr_extended_translation_offset(false).with_dma_mmo_qp(false);
            let host = caps.host.with_fmr(false).with_device_memory(0);
            identify(Capabilities { general, host }, 0x1011, (10, 16, 1200))
        },
    },
];

fn identify(caps: Capabilities, device: u16, (major, minor, patch): (u8, u8, u16)) -> Capabilities {
    let host = caps.host.with_pci_device_id(device).with_firmware_major(major);
    Capabilities { host: host.with_firmware_minor(minor).with_firmware_patch(patch), ..caps }
}

impl Model {
    /// What the model can do when nothing is overridden.
    pub fn capabilities(&self) -> Capabilities {
        let general = HcaCaps::new()
            .with_log_max_qp_sz(15)
            .with_log_max_srq_sz(15)
            .with_log_max_srq(17)
            .with_log_max_rmp(17)
            .with_log_max_umem(22)
            .with_log_max_xrcd(17)
            .with_log_max_mcg(16)
            .with_max_qp_mcg(240)
            .with_block_lb_mc(true)
            .with_cq_resize(true)
            .with_cq_moderation(true)
            .with_device_frequency_khz(1_000_000)
            .with_log_max_qp(17)
            .with_log_max_cq_sz(22)
            .with_log_max_cq(22)
            .with_log_max_mkey(23)
            .with_log_max_pd(22)
            .with_max_indirection(4)
            .with_umr_extended_translation_offset(true)
            .with_log_max_klm_list_size(16)
            .with_log_max_ra_req_qp(4)
            .with_log_max_ra_res_qp(4)
            .with_local_ca_ack_delay(16)
            .with_num_ports(1)
            .with_log_max_msg(30)
            .with_cqe_version(1)
            .with_atomic(true)
            .with_cq_oi(true)
            .with_pg(true)
            .with_rc(true)
            .with_uc(true)
            .with_ud(true)
            .with_xrc(true)
            .with_dct(true)
            .with_log_max_ra_req_dc(4)
            .with_log_max_ra_res_dc(4)
            .with_max_wqe_sz_sq_dc(1024)
            .with_fixed_buffer_size(true)
            .with_sctr_data_cqe(true)
            .with_dma_mmo_qp(true)
            .with_log_dma_mmo_max_size(21)
            .with_sho(true)
            .with_sigerr_cqe(true)
            .with_sigerr_domain_and_sig_type(true)
            .with_drain_sigerr(true)
            .with_sig_crc32c(true)
            .with_sig_crc64_xp10(true)
            .with_sig_block_4048(true)
            .with_log_pg_sz(umlx5_hw::PAGE_SHIFT)
            .with_max_wqe_sz_sq(1024)
            .with_max_wqe_sz_rq(512);
        let host = HostCaps::new().with_log_max_page_size(21).with_fast_reg(true).with_fmr(true);
        let host = host.with_timestamps_on_request(true).with_device_memory(128 << 10);
        (self.adjust)(Capabilities { general, host })
    }
}

/// A capability or limit that can be overridden.
pub struct Knob {
    /// Its name, which is Linux's where Linux has one.
    pub name: &'static str,
    /// What it means.
    pub meaning: &'static str,
    /// The lowest and the highest value that the card can carry out.
    pub range: (u8, u8),
    get: fn(&Capabilities) -> u8,
    set: fn(&mut Capabilities, u8),
}

impl Knob {
    /// Its value in `caps`.
    pub fn value(&self, caps: &Capabilities) -> u8 {
        (self.get)(caps)
    }
}

trait FromByte {
    fn from_byte(byte: u8) -> Self;
}

impl FromByte for u8 {
    fn from_byte(byte: u8) -> Self {
        byte
    }
}

impl FromByte for bool {
    fn from_byte(byte: u8) -> Self {
        byte != 0
    }
}

macro_rules! knobs {
    ($($page:ident.$field:ident: $low:literal..=$high:literal, $meaning:literal;)*) => {
        pastey::paste!(&[$(Knob {
            name: stringify!($field),
            meaning: $meaning,
            range: ($low, $high),
            get: |caps| caps.$page.$field().into(),
            set: |caps, value| caps.$page = caps.$page.[<with_ $field>](FromByte::from_byte(value)),
        }),*])
    };
}

/// What can be overridden.
pub const KNOBS: &[Knob] = knobs! {
    general.umr_extended_translation_offset: 0..=1, "a UMR can load a table of any size in chunks";
    general.umr_modify_entity_size_disabled: 0..=1, "a UMR cannot set a key's page size";
    general.umr_modify_atomic_disabled: 0..=1, "a UMR cannot change a key's atomic right";
    general.umr_indirect_mkey_disabled: 0..=1, "a UMR cannot load an indirect key";
    general.atomic: 0..=1, "atomic operations";
    general.pg: 0..=1, "on-demand paging";
    general.dct: 0..=1, "dynamically connected transport";
    general.sho: 0..=1, "signature keys";
    general.dma_mmo_qp: 0..=1, "the work request that copies memory";
    host.fast_reg: 0..=1, "fast-registration regions";
    host.fmr: 0..=1, "fast memory regions (FMRs)";
    host.log_max_page_size: 12..=46, "log2 of a key's largest page";
    general.log_max_klm_list_size: 2..=16, "log2 of the pieces in an indirect key";
    general.max_indirection: 1..=4, "how deep indirect keys can nest";
    general.log_max_mkey: 4..=23, "log2 of the keys of one open device";
    general.log_max_pd: 1..=22, "log2 of its protection domains";
    general.log_max_cq: 1..=22, "log2 of its completion queues";
    general.log_max_qp: 1..=17, "log2 of its queue pairs";
    general.log_max_cq_sz: 8..=22, "log2 of the entries in a completion queue";
    general.log_max_qp_sz: 10..=15, "log2 of the entries in a work queue";
    general.log_max_msg: 8..=30, "log2 of the bytes in a message";
};

/// A choice of card that cannot be met.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum ChoiceError {
    #[error("unknown card {0:?}; the cards are {list}", list = list(MODELS.iter().map(|m| m.name)))]
    Model(String),
    #[error("unknown capability {0:?}; they are {list}", list = list(KNOBS.iter().map(|k| k.name)))]
    Capability(String),
    #[error("the fabric has {count} cards, so there is no card {device}")]
    Device { device: u8, count: u8 },
    #[error("{name} must be a number from {} to {}, not {value:?}", range.0, range.1)]
    Value { name: &'static str, range: (u8, u8), value: String },
    #[error(transparent)]
    Address(#[from] AddressError),
    #[error("a RoCEv2 address serves one card, not {0}")]
    SharedAddress(u8),
}

fn list(names: impl Iterator<Item = &'static str>) -> String {
    names.collect::<Vec<_>>().join(", ")
}

/// A model with overrides.
#[derive(Clone, Copy)]
pub struct Choice {
    model: &'static Model,
    caps: Capabilities,
    devices: u8,
    roce: Option<IpAddr>,
}

impl Default for Choice {
    fn default() -> Self {
        Self { model: &MODELS[0], caps: MODELS[0].capabilities(), devices: 1, roce: None }
    }
}

impl Choice {
    /// The model called `name`, however it is capitalised or hyphenated.
    pub fn model(name: &str) -> Result<Self, ChoiceError> {
        let model = MODELS.iter().find(|model| same_name(model.name, name));
        let model = model.ok_or_else(|| ChoiceError::Model(name.to_owned()))?;
        Ok(Self { model, caps: model.capabilities(), ..Self::default() })
    }

    /// Overrides a capability.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), ChoiceError> {
        let knob = KNOBS.iter().find(|knob| same_name(knob.name, name));
        let knob = knob.ok_or_else(|| ChoiceError::Capability(name.to_owned()))?;
        (knob.set)(&mut self.caps, number(knob.name, knob.range, value)?);
        Ok(())
    }

    /// Gives the fabric this many such cards.
    pub fn set_devices(&mut self, count: &str) -> Result<(), ChoiceError> {
        self.devices = number("the number of devices", (1, umlx5_fabric::MAX_DEVICES), count)?;
        Ok(())
    }

    /// Makes the link Ethernet, with RoCEv2 on this IP address.
    pub fn set_roce(&mut self, address: &str) -> Result<(), ChoiceError> {
        self.roce = Some(Interface::parse(address)?);
        Ok(())
    }

    /// Whether the link is Ethernet.
    pub fn is_ethernet(&self) -> bool {
        self.roce.is_some()
    }

    /// The network interface under the card, as it is now, if the link is Ethernet.
    pub fn interface(&self) -> Result<Option<Interface>, ChoiceError> {
        if self.roce.is_some() && self.devices != 1 {
            return Err(ChoiceError::SharedAddress(self.devices));
        }
        Ok(self.roce.map(Interface::find).transpose()?)
    }

    /// How many cards the fabric has.
    pub fn devices(&self) -> u8 {
        self.devices
    }

    /// The card of a fabric with `settings`.
    pub fn from_settings(settings: &Settings) -> Result<Self, ChoiceError> {
        let (models, overrides): (Vec<_>, Vec<_>) =
            settings.iter().partition(|&(name, _)| name == MODEL_SETTING);
        let mut choice =
            models.first().map_or(Ok(Self::default()), |(_, name)| Self::model(name))?;
        overrides.into_iter().try_for_each(|(name, value)| match name {
            DEVICES_SETTING => choice.set_devices(value),
            ROCE_SETTING => choice.set_roce(value),
            _ => choice.set(name, value),
        })?;
        Ok(choice)
    }

    /// The settings of a fabric with this card.
    pub fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        if self.model.name != MODELS[0].name {
            settings.set(MODEL_SETTING, self.model.name);
        }
        if self.devices != 1 {
            settings.set(DEVICES_SETTING, self.devices);
        }
        self.roce.into_iter().for_each(|address| settings.set(ROCE_SETTING, address));
        let stock = self.model.capabilities();
        for knob in KNOBS.iter().filter(|knob| knob.value(&self.caps) != knob.value(&stock)) {
            settings.set(knob.name, knob.value(&self.caps));
        }
        settings
    }

    /// What the card can do.
    pub fn capabilities(&self) -> Capabilities {
        self.caps
    }
}

fn number(name: &'static str, range: (u8, u8), value: &str) -> Result<u8, ChoiceError> {
    let number = value.trim().parse().ok().filter(|number| (range.0..=range.1).contains(number));
    number.ok_or_else(|| ChoiceError::Value { name, range, value: value.into() })
}

fn same_name(ours: &str, typed: &str) -> bool {
    let letters = |name: &str| name.to_lowercase().replace(['-', '_', ' '], "");
    letters(ours) == letters(typed)
}

/// The LID of a card's port, counting cards from zero.
#[inline]
pub fn lid(device: u8) -> u16 {
    u16::from(device) + 1
}

/// The GID of a card's InfiniBand port.
pub(crate) fn gid(device: u8) -> [u8; 16] {
    port_context(device, 0).link_local_gid()
}

fn port_context(device: u8, host: u64) -> PortContext {
    const LINK_UP: u8 = 5;
    const ACTIVE: u8 = 4;
    let guid = GUID ^ host | u64::from(device) << 8;
    PortContext::new()
        .with_physical_state(LINK_UP)
        .with_state(ACTIVE)
        .with_node_guid(guid)
        .with_system_image_guid(guid)
        .with_port_guid(guid + 1)
        .with_lid(lid(device))
        .with_sm_lid(lid(0))
        .with_subnet_timeout(18)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_cards_have_equal_settings() {
        let mut spelled_out = Choice::model("ConnectX7").unwrap();
        spelled_out.set("PG", " 1").unwrap();
        assert_eq!(spelled_out.settings(), Settings::default());
    }

    #[test]
    fn settings_carry_the_whole_choice() {
        let mut choice = Choice::model("connect-ib").unwrap();
        choice.set("atomic", "0").unwrap();
        choice.set("log_max_page_size", "12").unwrap();
        let carried = Choice::from_settings(&choice.settings()).unwrap().capabilities();
        assert_eq!(carried, choice.capabilities());
        assert!(!carried.general.atomic() && !carried.host.fmr());
    }

    #[test]
    fn a_wrong_choice_names_the_right_ones() {
        let message = |result: Result<(), ChoiceError>| result.unwrap_err().to_string();
        assert!(message(Choice::model("cx9").map(drop)).contains("connectx-7, connectx-5"));
        assert!(message(Choice::default().set("odp", "1")).contains("atomic, pg"));
        assert!(message(Choice::default().set("log_max_msg", "31")).contains("from 8 to 30"));
    }
}
