//! The driver's identity service.

use outrigger_proto::csi::{self, plugin_capability};
use tonic::Status;

use super::{Call, Storage};

impl Call for csi::GetPluginInfoRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        Ok(csi::GetPluginInfoResponse { name: storage.name.clone(), vendor_version: "1".into(), ..Default::default() })
    }
}

impl Call for csi::GetPluginCapabilitiesRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let services = storage.services.iter().map(|kind| plugin_capability::Service { r#type: (*kind).into() });
        let capabilities =
            services.map(|service| csi::PluginCapability { r#type: Some(plugin_capability::Type::Service(service)) });
        Ok(csi::GetPluginCapabilitiesResponse { capabilities: capabilities.collect() })
    }
}

impl Call for csi::ProbeRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        Ok(csi::ProbeResponse { ready: Some(storage.is_ready) })
    }
}
