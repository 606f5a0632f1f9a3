//! What `weftlink info` says of GPUs.

use weftlink::transport::{Options, choose_devices};
use weftlink::{GpuInfo, Vendor};
use weftlink_engine::GpuDirect;
use weftlink_memory::device::{NicAbilities, Sysfs, Way};

use crate::output::Output;

/// A device that a job would use.
struct Nic {
    backend: String,
    name: String,
    abilities: NicAbilities,
}

pub(crate) fn describe(options: &Options, output: &mut Output) {
    let sysfs = Sysfs::default();
    let setting = match GpuDirect::read(&options.settings) {
        Ok(setting) => setting,
        Err(why) => return output.line(format_args!("GPUs: unavailable: {why}")),
    };
    let (on_the_bus, mut has_any) = (sysfs.vendors(), false);
    for vendor in Vendor::ALL {
        match vendor.gpus() {
            Ok(gpus) => {
                let nics = nics(vendor, options);
                gpus.iter().for_each(|gpu| describe_gpu(gpu, &nics, (&sysfs, setting), output));
                has_any |= !gpus.is_empty();
            }
            Err(why) if on_the_bus.contains(&vendor) => {
                output.line(format_args!("{vendor}: unavailable: {why}"));
                has_any = true;
            }
            Err(_) => {}
        }
    }
    if !has_any {
        output.line("GPUs: none");
    }
}

fn nics(vendor: Vendor, options: &Options) -> Vec<Nic> {
    let mut nics = Vec::new();
    for backend in weftlink::backends() {
        let found = backend.devices(options).and_then(|all| choose_devices(all, &options.settings));
        for device in found.unwrap_or_default() {
            if let Ok(transport) = backend.open(&device, options) {
                let abilities = GpuDirect::abilities(&*transport, vendor);
                nics.push(Nic { backend: backend.name().to_owned(), name: device.name, abilities });
            }
        }
    }
    nics
}

fn describe_gpu(
    gpu: &GpuInfo,
    nics: &[Nic],
    (sysfs, setting): (&Sysfs, GpuDirect),
    output: &mut Output,
) {
    output.line(format_args!("{gpu}: at {}", gpu.pci_address));
    for Nic { backend, name, abilities } in nics {
        if setting == GpuDirect::Off {
            output.line(format_args!("  {backend} {name}: {}", Way::Staged));
            output.line("    WEFTLINK_GPU_DIRECT is off");
            continue;
        }
        let diagnosis = sysfs.diagnose(gpu, (name, *abilities), setting == GpuDirect::On);
        output.line(format_args!("  {backend} {name}: {}", diagnosis.way));
        for obstacle in diagnosis.obstacles {
            output.line(format_args!("    {obstacle}"));
        }
    }
}
