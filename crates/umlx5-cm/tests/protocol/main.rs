//! Two machines on a virtual clock, with every message passing through its bytes.
//!
//! - `scripts` plays one exchange for each rule.
//! - `storms` plays many at once over a wire that loses, copies and reorders.

mod scripts;
mod storms;
mod wire;
