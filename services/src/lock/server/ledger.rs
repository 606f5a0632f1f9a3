//! The state file: what a server has to know of the one before it.
//!
//! It is one line, which lies within a sector and is rewritten in place. It is on the disk before
//! any grant that depends on it, and is written only as often as a lease is twice as long as any
//! before.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use weftlink_engine::{Error, Result};

use crate::rpc::clock::Time;
use crate::rpc::id_of;

const FORMAT: &str = "weftlink locks 1";
/// How many tokens one write sets aside.
const TOKENS_AT_ONCE: u64 = 1 << 32;

pub(super) struct Ledger {
    /// Locked, so that no two servers use it at once.
    file: File,
    path: PathBuf,
    last_token: u64,
    /// No token has been above this.
    ceiling: u64,
    /// No lease that anybody may have lasts longer than this, from now.
    longest_lease: Time,
}

fn line(ceiling: u64, lease: Time) -> String {
    let text = format!("{FORMAT} tokens {ceiling:020} lease {lease:020}");
    format!("{text} sum {:016x}\n", id_of(&text))
}

fn parse(text: &str) -> Option<(u64, Time)> {
    let mut words = text.strip_prefix(FORMAT)?.split_whitespace();
    let (ceiling, lease) = (words.nth(1)?.parse().ok()?, words.nth(1)?.parse().ok()?);
    (line(ceiling, lease) == text).then_some((ceiling, lease))
}

impl Ledger {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let system = |cause: io::Error| {
            let action = format!("use the lock server's state file {}", path.display());
            Error::from(weftlink_transport::Error::system(action, cause))
        };
        let whole = std::path::absolute(path).map_err(system)?;
        let folder = whole.parent().unwrap_or(&whole);
        std::fs::create_dir_all(folder).map_err(system)?;
        let opened =
            OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path);
        let (file, mut bytes, shown) = (opened.map_err(system)?, Vec::new(), path.display());
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(cause)) => return Err(system(cause)),
            Err(TryLockError::WouldBlock) => {
                let cause = format!("another lock server is using {shown}; give each its own file");
                return Err(Error::Argument(cause));
            }
        }
        (&file).take(512).read_to_end(&mut bytes).map_err(system)?;
        // An empty one has never been the ground for a grant.
        let earlier =
            if bytes.is_empty() { Some((0, 0)) } else { parse(&String::from_utf8_lossy(&bytes)) };
        let (ceiling, longest_lease) = earlier.ok_or_else(|| {
            Error::Malformed(format!(
                "{shown} is damaged, or is no state file of this release's lock server; \
                 remove it once every lease has run out, or name another"
            ))
        })?;
        // Then tokens grow even if the file is lost, as long as the clock has not gone back.
        let date = SystemTime::UNIX_EPOCH.elapsed().map_or(0, crate::rpc::clock::nanoseconds);
        let last_token = ceiling.max(date);
        let mut ledger = Self { file, path: path.to_owned(), last_token, ceiling, longest_lease };
        ledger.write(last_token.saturating_add(TOKENS_AT_ONCE), longest_lease).map_err(system)?;
        for folder in folder.ancestors().take(3) {
            // Not every file system can, and one that cannot has no need.
            let _ = File::open(folder).and_then(|folder| folder.sync_all());
        }
        Ok(ledger)
    }

    fn write(&mut self, ceiling: u64, lease: Time) -> io::Result<()> {
        self.file.write_all_at(line(ceiling, lease).as_bytes(), 0)?;
        self.file.sync_data()?;
        (self.ceiling, self.longest_lease) = (ceiling, lease);
        Ok(())
    }

    pub(super) fn longest_lease(&self) -> Time {
        self.longest_lease
    }

    /// To be called before a lease is promised, with how many tokens may be given out meanwhile.
    #[inline(always)]
    pub(super) fn prepare(&mut self, lease: Time, limit: Time, tokens: u64) -> Result<(), String> {
        if lease <= self.longest_lease && self.ceiling - self.last_token >= tokens {
            return Ok(());
        }
        self.extend(lease, limit)
    }

    #[cold]
    fn extend(&mut self, lease: Time, limit: Time) -> Result<(), String> {
        let longest = self.longest_lease;
        let lease = if lease > longest { lease.max(limit.min(2 * longest)) } else { longest };
        let ceiling = self.last_token.checked_add(TOKENS_AT_ONCE).ok_or("no token is left")?;
        let written = self.write(ceiling, lease);
        written.map_err(|cause| format!("the server cannot write {}: {cause}", self.path.display()))
    }

    pub(super) fn last_token(&self) -> u64 {
        self.last_token
    }

    pub(super) fn note_token(&mut self, token: u64) {
        self.last_token = token;
    }

    /// Spares the next server the wait for leases that nobody has.
    pub(super) fn close(&mut self, longest_lease: Time) {
        if let Err(cause) = self.write(self.ceiling, longest_lease) {
            log::warn!("a lock server cannot write {}: {cause}", self.path.display());
        }
    }
}
