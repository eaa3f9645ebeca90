//! The firmware commands that libmlx5 sends by itself: reading capabilities, and making the indirect
//! keys of `mlx5dv_create_mkey`. No other is passed on.

use umlx5_driver::{Error, IndirectKey};
use umlx5_hw::Qpn;
use umlx5_hw::command::{Command, CreateMkeyIn, ObjectIn, ObjectOut};
use umlx5_hw::mkey::{AccessMode, MkeyContext, Rights};

use super::Outcome;
use crate::abi::mlx5::attribute::*;
use crate::call::Call;
use crate::context::{Context, word};
use crate::errno::{Failure, unless};

pub(super) fn query(context: &Context, call: &mut Call<'_>) -> Outcome {
    call.accept(&[DEVX_OTHER_CMD_IN, DEVX_OTHER_CMD_OUT])?;
    let request: ObjectIn = call.input(DEVX_OTHER_CMD_IN)?;
    call.expect_output::<ObjectOut>(DEVX_OTHER_CMD_OUT)?;
    unless(request.command() != Command::QUERY_HCA_CAP, "this firmware command")?;
    let mut answer = vec![0; call.room(DEVX_OTHER_CMD_OUT)];
    let outcome = context.device.query_capabilities(request.op_mod(), &mut answer);
    call.output(DEVX_OTHER_CMD_OUT, &answer[..]);
    outcome.map_err(|error| {
        if matches!(error, Error::Command(_)) { Failure::Firmware } else { error.into() }
    })
}

pub(super) fn create(context: &Context, call: &mut Call<'_>) -> Outcome {
    call.accept(&[DEVX_OBJ_CREATE_HANDLE, DEVX_OBJ_CREATE_CMD_IN, DEVX_OBJ_CREATE_CMD_OUT])?;
    unless(
        call.input::<ObjectIn>(DEVX_OBJ_CREATE_CMD_IN)?.command() != Command::CREATE_MKEY,
        "this firmware command",
    )?;
    let request: CreateMkeyIn = call.input(DEVX_OBJ_CREATE_CMD_IN)?;
    call.expect_output::<ObjectOut>(DEVX_OBJ_CREATE_CMD_OUT)?;

    // The driver makes the key, so it must be in every bit the key that was asked for.
    let asked = request.context();
    let made = MkeyContext::new()
        .with_access_mode(AccessMode::KLM)
        .with_free(true)
        .with_umr_enabled(true)
        .with_rights(Rights::LOCAL_READ)
        .with_qpn(Qpn::ANY)
        .with_pd(asked.pd())
        .with_tag(asked.tag())
        .with_remote_invalidate(asked.remote_invalidate())
        .with_table_octowords(asked.table_octowords());
    let plain = CreateMkeyIn::new().with_command(Command::CREATE_MKEY).with_context(made);
    unless(request != plain, "any key but a free, plain indirect one")?;

    let pd = context.objects().pd(asked.pd().0)?;
    let key = IndirectKey::new(
        &pd,
        asked.table_octowords(),
        asked.remote_invalidate(),
        Some(asked.tag()),
    )?;
    call.output(DEVX_OBJ_CREATE_CMD_OUT, &ObjectOut::new().with_number(key.key().index()));
    call.set_handle(DEVX_OBJ_CREATE_HANDLE, word(context.objects().indirect_keys.insert(key)));
    Ok(())
}
