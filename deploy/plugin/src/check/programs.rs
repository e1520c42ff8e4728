//! Asks each of Outrigger's programs what it makes of a command line.

use outrigger_common::{
    cluster::api::Rule,
    controller::Spec,
    environment::Environment,
    process::{
        Fatal, Program,
        flags::{self, Flags},
        read_arguments,
    },
};

use crate::sidecar;

/// What a program would do with arguments that its parser accepts.
#[derive(Default)]
pub struct Reading {
    /// Why its checks would end it.
    pub exit: Option<String>,
    /// A warning for each argument that it passes over.
    pub ignored: Vec<String>,
    pub rules: Vec<Rule>,
    /// Where its Leases go, unless that is the pod's namespace.
    pub lease_namespace: Option<String>,
    pub has_default_fs_type: bool,
}

pub type Reader = fn(&[String], Environment) -> Result<Reading, flags::Error>;

/// None for a program that Outrigger does not have.
pub fn reader(program: &str) -> Option<Reader> {
    Some(match program {
        sidecar::PROVISIONER => |words, environment| {
            use csi_provisioner::{Options, PROGRAM};
            let (options, reading) = read(&PROGRAM, Options::read, Options::check, words, environment)?;
            let has_default_fs_type = !options.volumes.default_fs_type.is_empty();
            Ok(Reading { has_default_fs_type, ..reading.of_controller(&options, environment) })
        },
        sidecar::ATTACHER => |words, environment| {
            use csi_attacher::{Options, PROGRAM};
            let (options, reading) = read(&PROGRAM, Options::read, Options::check, words, environment)?;
            let has_default_fs_type = !options.default_fs_type.is_empty();
            Ok(Reading { has_default_fs_type, ..reading.of_controller(&options, environment) })
        },
        sidecar::RESIZER => |words, environment| {
            use csi_resizer::{Options, PROGRAM};
            let (options, reading) = read(&PROGRAM, Options::read, Options::check, words, environment)?;
            Ok(reading.of_controller(&options, environment))
        },
        sidecar::SNAPSHOTTER => |words, environment| {
            use csi_snapshotter::{Options, PROGRAM};
            let (options, reading) = read(&PROGRAM, Options::read, Options::check, words, environment)?;
            Ok(reading.of_controller(&options, environment))
        },
        sidecar::SNAPSHOT_CONTROLLER => |words, environment| {
            use snapshot_controller::{Options, PROGRAM};
            let (options, reading) = read(&PROGRAM, Options::read, Options::check, words, environment)?;
            Ok(reading.of_controller(&options, environment))
        },
        sidecar::REGISTRAR => |words, environment| {
            use csi_node_driver_registrar::{Options, PROGRAM};
            Ok(read(&PROGRAM, Options::read, Options::check, words, environment)?.1)
        },
        sidecar::LIVENESS_PROBE => |words, environment| {
            use livenessprobe::{Options, PROGRAM};
            Ok(read(&PROGRAM, Options::read, Options::check, words, environment)?.1)
        },
        _ => return None,
    })
}

fn read<O>(
    program: &Program,
    read_options: fn(&mut Flags) -> O,
    check: fn(&O, Environment) -> Result<(), Fatal>,
    words: &[String],
    environment: Environment,
) -> Result<(O, Reading), flags::Error> {
    let arguments = read_arguments(program, words, read_options)?;
    let checked = arguments.logging.map_err(Fatal::from).and_then(|()| check(&arguments.options, environment));
    let exit = checked.err().map(|fatal| fatal.to_string());
    Ok((arguments.options, Reading { exit, ignored: arguments.ignored, ..Reading::default() }))
}

impl Reading {
    fn of_controller(self, options: &impl Spec, environment: Environment) -> Self {
        Self { rules: options.rules(), lease_namespace: options.common().election.named_namespace(environment), ..self }
    }
}
