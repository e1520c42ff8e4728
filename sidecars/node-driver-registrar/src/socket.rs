//! The registration socket's file. During a rolling update two registrars share its path, and the newer one owns it.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use outrigger_common::driver::transport::{self, Listener, Stream};

pub struct Socket {
    path: PathBuf,
    listener: Listener,
    file: Identity,
    /// Another registrar's socket that refused a connection at the last check.
    refused_last_time: Option<Identity>,
}

impl Socket {
    /// Takes the path over from any socket that is there.
    pub fn replace(path: &Path) -> io::Result<Self> {
        // The registrar that we replace may fill the gap between the removal and the bind.
        let mut retries_left = 3;
        loop {
            match identify(path).and_then(|_| fs::remove_file(path)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
            match Self::create(path) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && retries_left > 0 => retries_left -= 1,
                outcome => return outcome,
            }
        }
    }

    fn create(path: &Path) -> io::Result<Self> {
        Ok(Self { listener: Listener::bind(path)?, file: identify(path)?, path: path.into(), refused_last_time: None })
    }

    pub async fn accept(&mut self) -> io::Result<Stream> {
        self.listener.accept().await
    }

    /// Makes the socket again if the path is empty or holds a dead one. Tells whether it did.
    pub async fn repair(&mut self) -> io::Result<bool> {
        *self = match identify(&self.path) {
            Ok(found) if found == self.file => return Ok(false),
            Ok(other) => {
                let connected = transport::connect_unix(&self.path).await;
                let is_dead = connected.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused);
                // It must refuse twice in a row, because a new socket refuses for a moment before it listens.
                let refused_before = self.refused_last_time == Some(other);
                self.refused_last_time = is_dead.then_some(other);
                if !(is_dead && refused_before) {
                    return Ok(false);
                }
                Self::replace(&self.path)?
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Self::create(&self.path)?,
            Err(error) => return Err(error),
        };
        Ok(true)
    }

    /// Makes our socket anew, which has the kubelet register the driver again. Tells whether it did.
    pub fn renew(&mut self) -> io::Result<bool> {
        let is_ours = self.is_ours();
        if is_ours {
            *self = Self::replace(&self.path)?;
        }
        Ok(is_ours)
    }

    pub fn remove(self) -> io::Result<()> {
        if self.is_ours() { fs::remove_file(&self.path) } else { Ok(()) }
    }

    pub fn is_ours(&self) -> bool {
        identify(&self.path).is_ok_and(|found| found == self.file)
    }
}

/// Device and inode. Our listener holds the inode, so its number is not reused.
#[cfg(unix)]
type Identity = (u64, u64);

#[cfg(unix)]
pub fn identify(path: &Path) -> io::Result<Identity> {
    use std::os::unix::fs::{FileTypeExt, MetadataExt};
    let file = fs::metadata(path)?;
    if file.file_type().is_socket() {
        Ok((file.dev(), file.ino()))
    } else {
        Err(io::Error::other("the file there is not a socket"))
    }
}

/// The time of the last write. Windows hands a new file the creation time of the one that it replaces.
#[cfg(windows)]
type Identity = std::time::SystemTime;

#[cfg(windows)]
pub fn identify(path: &Path) -> io::Result<Identity> {
    fs::symlink_metadata(path)?.modified()
}
