//! Choosing the provider, and what to ask of it on one of its domains.

use std::collections::BTreeSet;
use std::net::IpAddr;

use weftlink_transport::interfaces::Interface;
use weftlink_transport::settings::Settings;
use weftlink_transport::{Device, Error, ErrorKind, Options, Result};

use super::devices;
use super::library::{DEFAULT_FILE, Library};
use super::offer::{Offer, Query};
use super::profile::Family;
use super::sys::{FI_ATOMIC, FI_MR_PROV_KEY, FI_MSG, FI_RMA};

const PROVIDER: &str = "WEFTLINK_OFI_PROVIDER";
const LIBRARY: &str = "WEFTLINK_OFI_LIBRARY";

/// What the user asked for.
pub(crate) struct Request<'a> {
    library: &'static Library,
    provider: Option<&'a str>,
    local_ip: IpAddr,
}

/// Where a transport opens.
pub(crate) struct Site {
    pub(super) offer: Offer,
    /// The speed of its port, if that is known.
    pub(super) megabits: Option<u32>,
    /// Where its lifelines listen.
    pub(crate) ip: IpAddr,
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
            library: Library::load(setting(LIBRARY)?.unwrap_or(DEFAULT_FILE))?,
            local_ip: options.local_ip.to_canonical(),
        })
    }

    /// The domains of the chosen provider. The first also names the other providers.
    pub(crate) fn devices(&self) -> Result<Vec<Device>> {
        let (offers, others) = self.offers_by_choice()?;
        let mut devices = devices::list(&offers, self.local_ip)?;
        if !others.is_empty() {
            devices[0].description += &format!("; other providers: {}", providers(&others));
        }
        Ok(devices)
    }

    pub(crate) fn site(&self, device: &Device) -> Result<Site> {
        let (offers, _) = self.offers_by_choice()?;
        let (provider, name) = (offers[0].provider(), &device.name);
        let unusable = |what| {
            let cause = format_args!(
                "the provider {provider} {what} {name}; `weftlink info` lists its devices"
            );
            Error::new(ErrorKind::Unavailable, cause)
        };
        let domain = Vec::from_iter(offers.iter().filter(|offer| offer.domain_name() == *name));
        let first = *domain.first().ok_or_else(|| unusable("does not have"))?;
        let (ip, source, megabits) = if Family::of(first).runs_on_interfaces() {
            let interface = Interface::find(name, self.local_ip)?;
            let ip = interface.ip(self.local_ip);
            (ip, Some(ip), interface.megabits())
        } else {
            (self.local_ip, self.best_source(&domain), first.card().megabits)
        };
        let offer = self.most_capable(first, source)?;
        Ok(Site { offer: offer.ok_or_else(|| unusable("cannot listen on"))?, megabits, ip })
    }

    /// The address of a card that has several, such as RoCE's.
    fn best_source(&self, domain: &[&Offer]) -> Option<IpAddr> {
        domain.iter().filter_map(|offer| offer.source_ip()).min_by_key(|&ip| {
            let is_link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
            (ip != self.local_ip, is_link_local, ip.is_ipv4() != self.local_ip.is_ipv4())
        })
    }

    /// Only messages are asked for, so that a slow provider cannot win by having atomics.
    fn offers(&self, provider: Option<&str>) -> Result<Vec<Offer>> {
        let query = Query { capabilities: FI_MSG, provider, source: None };
        let mut offers = Offer::all(self.library, query)?;
        // The `efa` fabric of the same device needs no receive posted for every message.
        offers.retain(|offer| offer.fabric_name() != "efa-direct");
        offers.sort_by_key(Family::of);
        Ok(offers)
    }

    /// The offers of the best provider that the settings allow, which are never none, and the rest.
    fn offers_by_choice(&self) -> Result<(Vec<Offer>, Vec<Offer>)> {
        let offers = self.offers(self.provider)?;
        let best = offers.iter().min_by_key(|offer| offer.card().is_down);
        let provider = best.ok_or_else(|| self.no_provider())?.provider();
        Ok(offers.into_iter().partition(|offer| offer.provider() == provider))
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
        let others = providers(&self.offers(None).unwrap_or_default());
        let remedy = if others.is_empty() {
            "`fi_info -t FI_EP_RDM` lists those that work here".to_owned()
        } else {
            format!("choose one of {others}")
        };
        let version = self.library.version();
        let cause = format_args!("libfabric {version} finds no provider{condition}; {remedy}");
        Error::new(ErrorKind::Unavailable, cause)
    }

    /// The same domain with as many one-sided operations as it has, at the address `source`.
    fn most_capable(&self, domain: &Offer, source: Option<IpAddr>) -> Result<Option<Offer>> {
        let provider = domain.provider();
        let fits = |offer: &Offer| {
            let is_same_domain = offer.domain_name() == domain.domain_name();
            let is_in_place = match source {
                // An interface is known by its address, whatever the provider calls it.
                Some(_) if Family::of(domain).runs_on_interfaces() => offer.source_ip() == source,
                Some(_) => is_same_domain && offer.source_ip() == source,
                None => is_same_domain && offer.fabric_name() == domain.fabric_name(),
            };
            is_in_place && offer.provider() == provider
        };
        // For atomics, `ofi_rxm` files each region under its key. But a provider that chooses the
        // keys may cache its registrations, and give overlapping regions the same one. The second
        // region then takes the first one's entry, and the key is refused once either has closed.
        let confuses_regions = provider.ends_with("ofi_rxm") && domain.needs(FI_MR_PROV_KEY);
        let atomics = if confuses_regions { 0 } else { FI_ATOMIC };
        for extra in [FI_RMA | atomics, FI_RMA, 0] {
            let query = Query { capabilities: FI_MSG | extra, provider: Some(&provider), source };
            if let Some(offer) = Offer::all(self.library, query)?.into_iter().find(fits) {
                return Ok(Some(offer));
            }
        }
        Ok(None)
    }
}

fn providers(offers: &[Offer]) -> String {
    Vec::from_iter(BTreeSet::from_iter(offers.iter().map(Offer::provider))).join(", ")
}
