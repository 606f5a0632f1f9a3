//! The backend's settings.

use weftlink_transport::settings::{SettingError, Settings};
use weftlink_transport::{Error, ErrorKind, Result};

use crate::urma::abi;
use crate::wire::{Mode, Path};

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) library: String,
    pub(crate) mode: Option<Mode>,
    pub(crate) path: Option<Path>,
    pub(crate) eid_index: Option<u32>,
    pub(crate) priority: Option<u8>,
    /// A jetty's `err_timeout`.
    pub(crate) ack_timeout: u8,
}

impl Config {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        Self::parse(settings).map_err(|cause| Error::new(ErrorKind::Invalid, cause))
    }

    fn parse(settings: &Settings) -> Result<Self, SettingError> {
        let number = |name, most: u32| {
            let expected = format!("a number from 0 to {most}");
            settings.parse(name, &expected, |text| text.parse().ok().filter(|&n: &u32| n <= most))
        };
        let small = |name, most: u8| Ok(number(name, most.into())?.map(|number| number as u8));
        Ok(Self {
            library: settings.text("WEFTLINK_URMA_LIBRARY")?.unwrap_or("liburma.so.0").to_owned(),
            mode: settings.parse("WEFTLINK_URMA_MODE", "rm or rc", named([Mode::Rm, Mode::Rc]))?,
            path: settings.parse(
                "WEFTLINK_URMA_TP",
                "ctp or rtp",
                named([Path::Ctp, Path::Rtp]),
            )?,
            eid_index: number("WEFTLINK_URMA_EID_INDEX", 1023)?,
            priority: small("WEFTLINK_URMA_PRIORITY", abi::MAX_PRIORITY)?,
            ack_timeout: small("WEFTLINK_URMA_ACK_TIMEOUT", 31)?
                .unwrap_or(abi::TYPICAL_ERR_TIMEOUT),
        })
    }
}

fn named<T: ToString>(choices: [T; 2]) -> impl FnOnce(&str) -> Option<T> {
    |text| choices.into_iter().find(|choice| choice.to_string().eq_ignore_ascii_case(text))
}
