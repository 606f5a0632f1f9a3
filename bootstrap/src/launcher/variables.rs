//! The variables that launchers set.

use weftlink_transport::settings::{SettingError, Settings};

use crate::job::{ROOT, size_range};
use crate::{Error, MAX_RANKS};

/// Far more than a launcher needs to name a job or a host.
const MAX_TEXT_BYTES: usize = 1024;

pub(super) struct Variables(pub(super) Settings);

impl Variables {
    /// The process's environment, where a `WEFTLINK_ROOT` that was set in code counts too.
    pub(super) fn of_process(settings: &Settings) -> Self {
        let mut all = Settings::default();
        for (name, value) in std::env::vars_os() {
            all.set(&name.to_string_lossy(), value);
        }
        all.set(ROOT, settings.text(ROOT).ok().flatten().unwrap_or_default());
        Self(all)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.0.text(name) != Ok(None)
    }

    /// A variable that the launcher always sets.
    pub(super) fn required<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<T, Error> {
        let text = self.0.text(name)?.unwrap_or_default();
        let value = (!text.is_empty()).then(|| parse(text)).flatten();
        Ok(value.ok_or_else(|| {
            let shown = &text[..text.floor_char_boundary(MAX_TEXT_BYTES)];
            let remedy = "if no launcher has set it, set WEFTLINK_LAUNCHER=none";
            SettingError::new(name, shown, format_args!("{expected}; {remedy}"))
        })?)
    }

    /// A name, which is empty if it is not set.
    pub(super) fn name(&self, name: &str) -> Result<String, Error> {
        if !self.has(name) {
            return Ok(String::new());
        }
        let expected = format!("at most {MAX_TEXT_BYTES} bytes long");
        self.required(name, &expected, |text| (text.len() <= MAX_TEXT_BYTES).then(|| text.into()))
    }

    /// A number of ranks or of hosts.
    pub(super) fn count(&self, name: &str) -> Result<usize, Error> {
        let parse = |text: &str| text.parse().ok().filter(|count| (1..=MAX_RANKS).contains(count));
        self.required(name, &size_range(), parse)
    }

    /// Whether `name`, which a launcher may leave out, says that all `size` ranks are on this host.
    pub(super) fn counts_all(&self, name: &str, size: usize) -> Result<bool, Error> {
        Ok(self.has(name) && self.count(name)? == size)
    }

    pub(super) fn rank_and_size(&self, rank: &str, size: &str) -> Result<(usize, usize), Error> {
        let count = self.count(size)?;
        let expected = format!("a whole number below {size}, which is {count}");
        let parse = |text: &str| text.parse().ok().filter(|&rank| rank < count);
        Ok((self.required(rank, &expected, parse)?, count))
    }
}
