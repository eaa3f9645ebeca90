//! Setting faults on an open device.

use umlx5_driver::Device;
use umlx5_nic::{Card, Injection, Plan, PlanError};

/// The variable that holds the faults of each device that a process opens.
pub const FAULT_VAR: &str = "UMLX5_FAULT";

/// The faults that [`FAULT_VAR`] names.
pub fn faults_from_environment() -> Result<Plan, PlanError> {
    std::env::var_os(FAULT_VAR).unwrap_or_default().to_string_lossy().parse()
}

/// Sets `plan` on `card` and its driver.
pub fn inject(device: &Device, card: &Card, plan: &Plan) {
    for injection in &plan.0 {
        match *injection {
            Injection::FailRegistration(nth) => device.fail_registration(Some(nth)),
            Injection::None => device.fail_registration(None),
            _ => {}
        }
    }
    if !plan.0.is_empty() {
        card.inject(plan);
    }
}

/// A device that only serves connections shares the fate of the port and the card. The other faults
/// are for what the program itself asks.
pub(crate) fn applicable(mut plan: Plan, serves_connections: bool) -> Plan {
    use Injection::*;
    plan.0.retain(|fault| {
        !serves_connections
            || matches!(
                fault,
                Drop(_) | Delay(_) | Seed(_) | PortDown(_) | PortUp(_) | KillCard(_) | None
            )
    });
    plan
}
