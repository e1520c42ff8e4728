//! Writes the `Redact`, `Debug` and `Rpc` impls from the descriptors, so that no message can be forgotten.

use std::fmt::{Error, Write};

use heck::{ToSnakeCase, ToUpperCamelCase};
use prost_reflect::{EnumDescriptor, FieldDescriptor, FileDescriptor, Kind, MessageDescriptor};

pub fn for_file(file: &FileDescriptor) -> Result<String, Error> {
    let mut code = String::new();
    for message in file.messages() {
        write_message(&mut code, &message)?;
    }
    for service in file.services() {
        for method in service.methods() {
            let (request, reply) = (method.input(), method.output());
            let path = format!("/{}/{}", service.full_name(), method.name());
            let (request, reply) = (request.name(), reply.name());
            writeln!(code, "impl crate::Rpc for {request} {{ const PATH: &str = {path:?}; type Reply = {reply}; }}")?;
        }
    }
    Ok(code)
}

fn write_message(code: &mut String, message: &MessageDescriptor) -> Result<(), Error> {
    let mut visits = String::new();
    for field in message.fields().filter(|field| field.containing_oneof().is_none()) {
        writeln!(visits, "{}", visit(&field, &format!("&self.r#{}", field.name())))?;
    }
    for oneof in message.oneofs() {
        let name = rust_path(oneof.full_name(), message.package_name());
        let mut arms = String::new();
        for field in oneof.fields() {
            writeln!(arms, "Self::{}(value) => {{ {} }}", field.name().to_upper_camel_case(), visit(&field, "value"))?;
        }
        writeln!(code, "redacted_message!({name}, |self, fields| {{ match self {{ {arms} }} }});")?;
        writeln!(visits, "if let Some(choice) = &self.r#{} {{ choice.visit(fields); }}", oneof.name())?;
    }
    let name = rust_path(message.full_name(), message.package_name());
    writeln!(code, "redacted_message!({name}, |self, fields| {{ {visits} }});")?;

    for child in message.child_enums() {
        writeln!(code, "debug_by_name!({});", enum_path(&child))?;
    }
    for child in message.child_messages().filter(|child| !child.is_map_entry()) {
        write_message(code, &child)?;
    }
    Ok(())
}

fn visit(field: &FieldDescriptor, value: &str) -> String {
    let name = field.name();
    let secret = field.options().get_field_by_name("debug_redact").and_then(|flag| flag.as_bool()) == Some(true);
    match field.kind() {
        _ if secret => format!("fields.secret({name:?}, {value});"),
        Kind::Enum(kind) => format!("fields.named::<{}>({name:?}, *{value});", enum_path(&kind)),
        _ => format!("fields.plain({name:?}, {value});"),
    }
}

fn enum_path(kind: &EnumDescriptor) -> String {
    rust_path(kind.full_name(), kind.package_name())
}

/// Where prost puts a type: `csi.v1.A.B` becomes `a::B`.
fn rust_path(full_name: &str, package: &str) -> String {
    let mut parts: Vec<&str> = full_name.trim_start_matches(package).split('.').skip(1).collect();
    let name = parts.pop().unwrap_or_default().to_upper_camel_case();
    parts.iter().map(|outer| outer.to_snake_case()).chain([name]).collect::<Vec<_>>().join("::")
}
