//! The user's `WEFTLINK_` variables, and the one place that reads their values.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

/// A setting whose value makes no sense.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name} is {value:?}, but must be {expected}")]
#[non_exhaustive]
pub struct SettingError {
    /// The variable.
    pub name: String,
    /// What it was set to.
    pub value: String,
    /// What it should look like.
    pub expected: String,
}

impl SettingError {
    /// The error for `name` holding `value`.
    pub fn new(name: &str, value: impl ToString, expected: impl ToString) -> Self {
        Self { name: name.to_owned(), value: value.to_string(), expected: expected.to_string() }
    }
}

/// Settings by variable name. Space around a value is ignored, and an empty one counts as unset.
#[derive(Clone, Default)]
pub struct Settings(BTreeMap<String, OsString>);

impl Settings {
    /// The `WEFTLINK_` variables of this process.
    pub fn from_env() -> Self {
        let named = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok().filter(|name| name.starts_with("WEFTLINK_"))?, value))
        });
        Self(named.collect())
    }

    /// Sets or replaces one.
    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.0.insert(name.to_owned(), value.into());
    }

    /// The names of those that have been given.
    #[doc(hidden)]
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// The setting as text.
    ///
    /// # Errors
    /// If it is not UTF-8. The value is not shown, for it may be a secret.
    pub fn text(&self, name: &str) -> Result<Option<&str>, SettingError> {
        let Some(value) = self.0.get(name) else { return Ok(None) };
        let text = value.to_str().ok_or_else(|| SettingError::new(name, "\u{fffd}", "UTF-8"))?;
        Ok(Some(text.trim()).filter(|text| !text.is_empty()))
    }

    /// The setting as `parse` reads it.
    ///
    /// # Errors
    /// If `parse` gives `None`. The message says that the value must be `expected`.
    pub fn parse<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, SettingError> {
        self.text(name)?
            .map(|text| parse(text).ok_or_else(|| SettingError::new(name, text, expected)))
            .transpose()
    }
}

/// Shows the names alone, because one of the values is a secret.
impl std::fmt::Debug for Settings {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_set().entries(self.0.keys()).finish()
    }
}

/// Reads a number of bytes, such as `4096`, `64k`, `64 KB` or `1.5MiB`. Units are powers of 1,024.
pub fn parse_bytes(text: &str) -> Option<usize> {
    parse_size::Config::new().with_binary().parse_size(text.trim()).ok()?.try_into().ok()
}

/// Reads a time above zero, such as `500ms`, `2 min` or `1h 30m`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let text = text.trim().to_lowercase();
    let duration = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok()?,
        Err(_) => humantime::parse_duration(&text).ok()?,
    };
    Some(duration).filter(|duration| !duration.is_zero())
}

/// Reads `on` or `off`, and the other words that people use for them.
pub fn parse_switch(text: &str) -> Option<bool> {
    match text.trim().to_lowercase().as_str() {
        "1" | "on" | "yes" | "true" => Some(true),
        "0" | "off" | "no" | "false" => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["65536", "64k", "64K", "64KiB", " 64 kib\r\n", "64KB", "0.0625M"] {
            assert_eq!(parse_bytes(text), Some(65536), "{text:?}");
        }
        for text in ["", "-1", "lots", "64q", "1e30"] {
            assert_eq!(parse_bytes(text), None, "{text:?}");
        }
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        for text in ["90", "90.0", "90s", "90 S", "1m 30s", "1.5min", "90000MS\r", "90 seconds"] {
            assert_eq!(parse_duration(text), Some(Duration::from_secs(90)), "{text:?}");
        }
        for text in ["", "0", "0s", "-3", "nan", "inf", "soon", "1e99"] {
            assert_eq!(parse_duration(text), None, "{text:?}");
        }
    }

    #[test]
    fn a_bad_value_is_named_and_a_blank_one_is_unset() {
        let mut settings = Settings::default();
        settings.set("WEFTLINK_A", " 12x ");
        settings.set("WEFTLINK_B", " \r");
        let number = |name| settings.parse(name, "a number", |text| text.parse::<u32>().ok());
        let error = number("WEFTLINK_A").unwrap_err();
        assert_eq!(error.to_string(), "WEFTLINK_A is \"12x\", but must be a number");
        assert_eq!(number("WEFTLINK_B"), Ok(None));
        assert!(!format!("{settings:?}").contains("12x"));
    }
}
