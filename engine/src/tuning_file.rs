//! What `weftlink tune` has measured, as the file that `WEFTLINK_TUNING_FILE` names.

use std::fs::File;
use std::io::Read;

use serde::{Deserialize, Serialize};
use weftlink_transport::Options;
use weftlink_transport::settings::{SettingError, Settings};

const SETTING: &str = "WEFTLINK_TUNING_FILE";
const FORMAT_VERSION: u32 = 1;
const LONGEST: u64 = 1 << 20;

/// Each field is the default of a setting, which wins if the user has set it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TuningFile {
    format_version: u32,
    /// The size of the communicators that `algorithms` are for.
    pub ranks: usize,
    /// Rules, as in `WEFTLINK_ALGORITHMS`.
    #[serde(default)]
    pub algorithms: Vec<String>,
    /// For `WEFTLINK_SHM_WINDOW`.
    pub shm_window: Option<usize>,
    /// For `WEFTLINK_SHM_READ_FROM`.
    pub shm_read_from: Option<usize>,
}

#[derive(Deserialize)]
struct Versioned {
    format_version: u32,
}

impl TuningFile {
    /// One that changes nothing.
    pub fn new(ranks: usize) -> Self {
        let (format_version, algorithms) = (FORMAT_VERSION, Vec::new());
        Self { format_version, ranks, algorithms, shm_window: None, shm_read_from: None }
    }

    /// Reads the file, if the settings name one.
    ///
    /// # Errors
    /// If it cannot be read, is malformed, or has another version.
    pub fn named_by(settings: &Settings) -> Result<Option<Self>, SettingError> {
        let Some(path) = settings.text(SETTING)? else { return Ok(None) };
        Self::read(path).map(Some).map_err(|cause| Self::refusal(settings, cause))
    }

    /// The error for something wrong in that file.
    pub fn refusal(settings: &Settings, cause: impl std::fmt::Display) -> SettingError {
        let path = settings.text(SETTING).ok().flatten().unwrap_or_default();
        SettingError::new(SETTING, path, format!("a file that `weftlink tune` wrote: {cause}"))
    }

    fn read(path: &str) -> Result<Self, Box<dyn std::error::Error>> {
        let mut text = String::new();
        if File::open(path)?.take(LONGEST + 1).read_to_string(&mut text)? as u64 > LONGEST {
            return Err("it is over 1 MiB long".into());
        }
        let text = text.trim_start_matches('\u{feff}');
        match serde_json::from_str::<Versioned>(text)?.format_version {
            FORMAT_VERSION => Ok(serde_json::from_str(text)?),
            other => {
                Err(format!("this release reads version {FORMAT_VERSION}, and not {other}").into())
            }
        }
    }
}

/// The options, with the file's values for the settings that are unset.
pub(crate) fn tuned(options: &Options) -> Result<Options, SettingError> {
    let mut options = options.clone();
    let Some(file) = TuningFile::named_by(&options.settings)? else { return Ok(options) };
    for (name, value) in
        [("WEFTLINK_SHM_WINDOW", file.shm_window), ("WEFTLINK_SHM_READ_FROM", file.shm_read_from)]
    {
        if let (Some(value), None) = (value, options.settings.text(name)?) {
            options.settings.set(name, value.to_string());
        }
    }
    Ok(options)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = r#"{"format_version": 1, "ranks": 2, "algorithms": [],
        "shm_window": 65536, "shm_read_from": 1048576}"#;

    fn tuned_by(text: &str) -> Result<Settings, SettingError> {
        let (file, mut options) = (tempfile::NamedTempFile::new().unwrap(), Options::default());
        std::fs::write(&file, text).unwrap();
        options.settings.set(SETTING, file.path());
        options.settings.set("WEFTLINK_SHM_READ_FROM", "4M");
        tuned(&options).map(|options| options.settings)
    }

    #[test]
    fn it_fills_in_only_what_is_unset() {
        for text in [SAMPLE.to_owned(), format!("\u{feff}{}\r\n", SAMPLE.replace('\n', "\r\n"))] {
            let settings = tuned_by(&text).unwrap();
            assert_eq!(settings.text("WEFTLINK_SHM_WINDOW"), Ok(Some("65536")));
            assert_eq!(settings.text("WEFTLINK_SHM_READ_FROM"), Ok(Some("4M")));
        }
    }

    #[test]
    fn a_bad_file_is_refused_with_its_cause() {
        for (text, cause) in [
            (r#"{"format_version": 2, "novelty": 1}"#.to_owned(), "version 1, and not 2"),
            (SAMPLE.replace("shm_window", "shm_widow"), "unknown field `shm_widow`"),
            (String::new(), "line 1"),
            (" ".repeat(2 << 20), "over 1 MiB"),
        ] {
            let error = tuned_by(&text).unwrap_err().to_string();
            assert!(error.starts_with(SETTING) && error.contains(cause), "{error}");
        }
    }
}
