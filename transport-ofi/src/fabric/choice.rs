//! Choosing the provider and domain.

use std::net::IpAddr;

use weftlink_transport::settings::Settings;
use weftlink_transport::{Device, Error, ErrorKind, Options, Result, Usage};

use super::library::{DEFAULT_FILE, Library};
use super::offer::{Offer, Query};
use super::profile::Family;
use super::sys::{FI_ATOMIC, FI_MSG, FI_RMA};

const PROVIDER: &str = "WEFTLINK_OFI_PROVIDER";
const DOMAIN: &str = "WEFTLINK_OFI_DOMAIN";
const LIBRARY: &str = "WEFTLINK_OFI_LIBRARY";

/// What the user asked for.
pub(crate) struct Request<'a> {
    library: &'static Library,
    provider: Option<&'a str>,
    domain: Option<&'a str>,
    local_ip: IpAddr,
}

/// libfabric applies this filter by itself.
fn provider_filter() -> Option<String> {
    std::env::var("FI_PROVIDER").ok().filter(|filter| !filter.is_empty())
}

impl<'a> Request<'a> {
    pub(crate) fn names_a_provider(settings: &Settings) -> bool {
        settings.text(PROVIDER) != Ok(None) || provider_filter().is_some()
    }

    /// Reads the settings, and loads the library.
    pub(crate) fn read(options: &'a Options) -> Result<Self> {
        let setting =
            |name| options.settings.text(name).map_err(|why| Error::new(ErrorKind::Invalid, why));
        Ok(Self {
            provider: setting(PROVIDER)?,
            domain: setting(DOMAIN)?,
            library: Library::load(setting(LIBRARY)?.unwrap_or(DEFAULT_FILE))?,
            local_ip: options.local_ip.to_canonical(),
        })
    }

    /// One device for each provider and domain, in order of preference.
    pub(crate) fn devices(&self) -> Result<Vec<Device>> {
        let mut devices = Vec::<Device>::new();
        for offer in self.candidates()? {
            let name = label(&offer);
            if devices.iter().all(|device| device.name != name) {
                let state = if offer.is_down() { ", port down" } else { "" };
                let (fabric, version) = (offer.fabric_name(), self.library.version());
                let mut device =
                    Device::new(name, format!("fabric {fabric}, libfabric {version}{state}"));
                device.usage = if devices.is_empty() { Usage::AsFallback } else { Usage::IfListed };
                devices.push(device);
            }
        }
        Ok(devices)
    }

    pub(crate) fn choose(&self) -> Result<Offer> {
        let candidates = self.candidates()?;
        let mut tried = Vec::new();
        for candidate in candidates.iter().filter(|offer| !offer.is_down()) {
            // A query with a source address covers all of the provider's domains.
            if !tried.contains(&candidate.provider()) {
                if let Some(offer) = self.most_capable(candidate)? {
                    return Ok(offer);
                }
                tried.push(candidate.provider());
            }
        }
        let names = list(candidates.iter().map(label));
        let cause = if tried.is_empty() {
            format!("the port of each of {names} is down; bring one up")
        } else {
            format!(
                "none of {names} can listen on this rank's address, {}; \
                 start the job at an address on the fabric's network, or choose another domain",
                self.local_ip
            )
        };
        Err(Error::new(ErrorKind::Unavailable, cause))
    }

    /// Only messages are asked for, so that a slow provider cannot win by having atomics.
    fn offers(&self, provider: Option<&str>) -> Result<Vec<Offer>> {
        let query = Query { capabilities: FI_MSG, provider, source: None };
        let mut offers = Offer::all(self.library, query)?;
        // The `efa` fabric of the same device needs no receive posted for every message.
        offers.retain(|offer| offer.fabric_name() != "efa-direct");
        offers.sort_by_key(|offer| Family::of(offer).is_last_resort());
        Ok(offers)
    }

    /// What the settings allow, which is never nothing.
    fn candidates(&self) -> Result<Vec<Offer>> {
        let mut offers = self.offers(self.provider)?;
        if offers.is_empty() {
            return Err(self.no_provider());
        }
        if let Some(domain) = self.domain {
            let known = list(offers.iter().map(Offer::domain_name));
            offers.retain(|offer| offer.domain_name() == domain);
            if offers.is_empty() {
                let cause = format_args!("{DOMAIN} is {domain:?}, but must be one of {known}");
                return Err(Error::new(ErrorKind::Unavailable, cause));
            }
        }
        Ok(offers)
    }

    fn no_provider(&self) -> Error {
        let named = self.provider.map(|name| format!("{PROVIDER}={name}"));
        let filter = provider_filter().map(|filter| format!("FI_PROVIDER={filter}"));
        let wishes: Vec<_> = named.into_iter().chain(filter).collect();
        let condition = if wishes.is_empty() {
            String::new()
        } else {
            format!(" with {}", wishes.join(" and "))
        };
        let others = list(self.offers(None).unwrap_or_default().iter().map(Offer::provider));
        let remedy = if others.is_empty() {
            "`fi_info -t FI_EP_RDM` lists those that work here".to_owned()
        } else {
            format!("choose one of {others}")
        };
        let version = self.library.version();
        let cause = format_args!("libfabric {version} finds no provider{condition}; {remedy}");
        Error::new(ErrorKind::Unavailable, cause)
    }

    /// The candidate with as many one-sided operations as it has, at this rank's address.
    fn most_capable(&self, candidate: &Offer) -> Result<Option<Offer>> {
        let provider = candidate.provider();
        let source = candidate.uses_ip().then_some(self.local_ip);
        let fits = |offer: &Offer| {
            let is_in_place = match source {
                Some(ip) => {
                    offer.source_ip() == Some(ip)
                        && self.domain.is_none_or(|name| name == offer.domain_name())
                }
                None => {
                    offer.fabric_name() == candidate.fabric_name()
                        && offer.domain_name() == candidate.domain_name()
                }
            };
            is_in_place && offer.provider() == provider
        };
        for extra in [FI_RMA | FI_ATOMIC, FI_RMA, 0] {
            let query = Query { capabilities: FI_MSG | extra, provider: Some(&provider), source };
            if let Some(offer) = Offer::all(self.library, query)?.into_iter().find(fits) {
                return Ok(Some(offer));
            }
        }
        Ok(None)
    }
}

fn label(offer: &Offer) -> String {
    format!("{} on {}", offer.provider(), offer.domain_name())
}

fn list(names: impl Iterator<Item = String>) -> String {
    Vec::from_iter(std::collections::BTreeSet::from_iter(names)).join(", ")
}
