//! `--csi-address`, parsed without touching the system.

use std::fmt;

/// Where a gRPC server listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// The path of a Unix socket.
    Unix(String),
    /// A Linux socket that has a name but no file.
    Abstract(String),
    /// The full name of a Windows named pipe.
    Pipe(String),
    /// A host and a port.
    Tcp(String),
}

/// The system whose spelling of addresses applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    /// Linux, and the systems like it.
    Unix,
    /// Windows, with its drive letters and named pipes.
    Windows,
}

impl Platform {
    /// The platform that this program was built for.
    pub const CURRENT: Self = if cfg!(windows) { Self::Windows } else { Self::Unix };
}

/// Why `--csi-address` was refused.
#[derive(Debug, thiserror::Error)]
#[error("cannot use --csi-address={address}: {reason}")]
pub struct AddressError {
    address: String,
    reason: &'static str,
}

impl Address {
    /// Reads any spelling that upstream takes on `platform`, and those of named pipes.
    pub fn parse(text: &str, platform: Platform) -> Result<Self, AddressError> {
        let refuse = |reason| Err(AddressError { address: text.into(), reason });
        let address = if let Some(name) = pipe_name(text) {
            Self::Pipe(format!(r"\\.\pipe\{name}"))
        } else if let Some(name) = text.strip_prefix("unix-abstract:") {
            Self::Abstract(name.into())
        } else if let Some(path) = text.strip_prefix("unix://").or_else(|| text.strip_prefix("unix:")) {
            // In unix:///C:/csi.sock the third slash is the URL's, not the path's.
            let path =
                path.strip_prefix('/').filter(|rest| platform == Platform::Windows && has_drive(rest)).unwrap_or(path);
            Self::Unix(path.into())
        } else if text.starts_with('/') || platform == Platform::Windows && (has_drive(text) || text.starts_with('\\'))
        {
            Self::Unix(text.into())
        } else if let Some(target) = host_and_port(text) {
            Self::Tcp(target.into())
        } else {
            return refuse("expected an absolute socket path, unix://PATH or a named pipe");
        };
        match (&address, platform) {
            (Self::Unix(name) | Self::Abstract(name), _) if name.is_empty() => refuse("the socket has no name"),
            (Self::Pipe(_), Platform::Unix) => refuse("named pipes exist only on Windows"),
            (Self::Abstract(_), Platform::Windows) => refuse("abstract sockets exist only on Linux"),
            _ => Ok(address),
        }
    }
}

fn has_drive(path: &str) -> bool {
    matches!(path.as_bytes(), [letter, b':', b'\\' | b'/', ..] if letter.is_ascii_alphabetic())
}

/// Takes either slash, and any number of them, because YAML and shells double or halve backslashes.
fn pipe_name(text: &str) -> Option<String> {
    let path = text.strip_prefix("npipe:").or_else(|| text.starts_with(['\\', '/']).then_some(text))?;
    let parts: Vec<&str> = path.split(['\\', '/']).filter(|part| !part.is_empty()).collect();
    let is_unc = path.starts_with(r"\\") || path.starts_with("//");
    match parts.as_slice() {
        [".", pipe, name @ ..] if is_unc && pipe.eq_ignore_ascii_case("pipe") && !name.is_empty() => {
            Some(name.join(r"\"))
        }
        [name] if path != text => Some((*name).into()),
        _ => None,
    }
}

fn host_and_port(text: &str) -> Option<&str> {
    let target = text.strip_prefix("dns:///").or_else(|| text.strip_prefix("passthrough:///")).unwrap_or(text);
    let (host, port) = target.rsplit_once(':')?;
    (!host.contains('/') && port.parse::<u16>().is_ok()).then_some(target)
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(name) | Self::Pipe(name) | Self::Tcp(name) => f.write_str(name),
            Self::Abstract(name) => write!(f, "@{name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Address::*, *};

    #[test]
    fn each_spelling_is_read_as_its_platform_reads_it() {
        let unix = |path: &str| Some(Unix(path.into()));
        let pipe = || Some(Pipe(r"\\.\pipe\csi".into()));
        let tcp = || Some(Tcp("localhost:9000".into()));
        for (text, on_unix, on_windows) in [
            ("/csi/a.sock", unix("/csi/a.sock"), unix("/csi/a.sock")),
            ("unix:///csi/a.sock", unix("/csi/a.sock"), unix("/csi/a.sock")),
            ("unix:/csi/a.sock", unix("/csi/a.sock"), unix("/csi/a.sock")),
            ("unix:a.sock", unix("a.sock"), unix("a.sock")),
            (r"unix://C:\csi\a.sock", unix(r"C:\csi\a.sock"), unix(r"C:\csi\a.sock")),
            (r"unix://C:\\csi\\a.sock", unix(r"C:\\csi\\a.sock"), unix(r"C:\\csi\\a.sock")),
            ("unix:///C:/a.sock", unix("/C:/a.sock"), unix("C:/a.sock")),
            (r"C:\csi\a.sock", None, unix(r"C:\csi\a.sock")),
            (r"\csi\a.sock", None, unix(r"\csi\a.sock")),
            ("unix-abstract:csi", Some(Abstract("csi".into())), None),
            (r"\\.\pipe\csi", None, pipe()),
            (r"\\\\.\\pipe\\csi", None, pipe()),
            ("//./pipe/csi", None, pipe()),
            ("npipe:////./pipe/csi", None, pipe()),
            (r"npipe://\\.\pipe\csi", None, pipe()),
            ("npipe://csi", None, pipe()),
            ("localhost:9000", tcp(), tcp()),
            ("dns:///localhost:9000", tcp(), tcp()),
            ("tcp://localhost:9000", None, None),
            ("csi/a.sock", None, None),
            ("unix://", None, None),
            ("", None, None),
        ] {
            assert_eq!(Address::parse(text, Platform::Unix).ok(), on_unix, "{text} on Unix");
            assert_eq!(Address::parse(text, Platform::Windows).ok(), on_windows, "{text} on Windows");
        }
    }
}
