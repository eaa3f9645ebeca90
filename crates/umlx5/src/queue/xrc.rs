//! The receiving side of extended reliable connections (XRC).

use std::fmt;
use std::sync::Arc;

use umlx5_driver::{self as driver, Qp, Xrcd};

use super::link::Fate;
use crate::error::require;
use crate::{Address, Cause, Device, Error, QueuePairOptions, Result};

/// Joins [targets](XrcTarget) to [shared receive queues](crate::SharedReceiveOptions::xrc): a sender
/// that is connected to one target reaches all the queues. Clones are the same domain.
#[derive(Clone)]
pub struct XrcDomain {
    xrcd: Arc<Xrcd>,
    device: Device,
}

/// What a queue pair of [`Transport::Xrc`](crate::Transport::Xrc) connects to. It has no queues.
pub struct XrcTarget {
    qp: Qp,
    fate: Arc<Fate>,
    address: Address,
    options: QueuePairOptions,
    device: Device,
}

impl Device {
    /// Makes an XRC domain for this open device alone.
    pub fn xrc_domain(&self) -> Result<XrcDomain> {
        Ok(XrcDomain { xrcd: Xrcd::new(&self.driver)?, device: self.clone() })
    }

    /// Opens the XRC domain that every process on this card gets for `name`.
    pub fn named_xrc_domain(&self, name: u16) -> Result<XrcDomain> {
        Ok(XrcDomain { xrcd: Xrcd::named(&self.driver, name.into())?, device: self.clone() })
    }
}

impl XrcDomain {
    /// Makes a target for senders whose packets have `mtu` bytes.
    pub fn target(&self, mtu: usize) -> Result<XrcTarget> {
        let (device, fate) = (self.device.clone(), Arc::<Fate>::default());
        let options = QueuePairOptions::new().mtu(mtu);
        options.mtu_code()?;
        let qp = Qp::xrc_target(&self.xrcd, fate.listener(&device))?;
        qp.modify(&options.opening(driver::Transport::XrcTarget, device.driver.caps()))?;
        let address = Address::fresh(device.port()?, qp.number());
        Ok(XrcTarget { qp, fate, address, options, device })
    }

    pub(super) fn on(&self, device: &Device) -> Result<&Arc<Xrcd>> {
        require(Arc::ptr_eq(&self.device.driver, &device.driver), || {
            Error::Invalid("the XRC domain belongs to another device")
        })?;
        Ok(&self.xrcd)
    }
}

impl XrcTarget {
    /// What its sender must connect to.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Connects it to `sender`, once in its life.
    pub fn connect(&self, sender: Address) -> Result<()> {
        let (transport, caps) = (driver::Transport::XrcTarget, self.device.driver.caps());
        let [receiving, _] = self.options.connecting_as(transport, self.address, sender, caps)?;
        Ok(self.qp.modify(&receiving)?)
    }

    /// Why it has stopped, if it has.
    pub fn failure(&self) -> Option<Cause> {
        self.fate.cause()
    }
}

impl fmt::Debug for XrcDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "XrcDomain({:#x})", self.xrcd.number())
    }
}

impl fmt::Debug for XrcTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "XrcTarget({})", self.address)
    }
}
