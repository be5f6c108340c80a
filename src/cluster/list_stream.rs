//! Reads a list one item at a time, so that it never has to fit in memory.
//!
//! Paging would bound the memory too, but an API server may read later pages from etcd, which has no index by node:
//! listing the pods of one node would then scan all pods.

use std::time::Duration;

use futures::AsyncBufReadExt;
use k8s_openapi::api::core::v1 as corev1;
use kube::Resource;
use kube::api::ListParams;
use serde::de::DeserializeOwned;

use super::client::ApiClient;
use super::error::Error;
use crate::api::Labels;
use crate::pods::Pod;

const TIMEOUT: Duration = Duration::from_secs(30);
/// A list is an object, whose only array holds the items.
const ITEM_DEPTH: usize = 2;

impl ApiClient {
    /// Calls `visit` with each pod that is bound to a node. On an error, some may have been visited and others not.
    pub async fn for_each_pod_on(&self, node: &str, visit: impl FnMut(Pod)) -> Result<(), Error> {
        self.for_each_pod(None, ListParams::default().fields(&format!("spec.nodeName={node}")), visit).await
    }

    /// The same for the pods of a namespace that have these labels. With no label, there are none.
    pub async fn for_each_pod_in(&self, namespace: &str, labels: &Labels, visit: impl FnMut(Pod)) -> Result<(), Error> {
        let selector: kube::core::Selector =
            labels.iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
        if selector.selects_all() {
            return Ok(());
        }
        self.for_each_pod(Some(namespace), ListParams::default().labels_from(&selector), visit).await
    }

    async fn for_each_pod(
        &self,
        namespace: Option<&str>,
        params: ListParams,
        mut visit: impl FnMut(Pod),
    ) -> Result<(), Error> {
        let unanswered = |error: &dyn std::fmt::Display| Error::Unanswered(error.to_string());
        let request = kube::core::Request::new(corev1::Pod::url_path(&(), namespace)).list(&params);
        let request = request.map_err(|error| unanswered(&error))?;
        let read = async {
            let body = self.client().request_stream(request).await?;
            let mut body = std::pin::pin!(body);
            let mut splitter = Splitter::default();
            while !splitter.is_complete {
                let chunk = body.fill_buf().await.map_err(|error| unanswered(&error))?;
                let length = chunk.len();
                if length == 0 {
                    return Err(unanswered(&"the list was cut short"));
                }
                splitter.feed(chunk, &mut visit)?;
                body.consume_unpin(length);
            }
            Ok(())
        };
        tokio::time::timeout(TIMEOUT, read).await.map_err(|elapsed| unanswered(&elapsed))?
    }
}

/// Finds the items in the JSON of a list, wherever its chunks happen to end.
#[derive(Default)]
struct Splitter {
    depth: usize,
    is_in_array: bool,
    is_in_string: bool,
    is_escaped: bool,
    is_complete: bool,
    /// What has arrived of the current item.
    item: Vec<u8>,
}

impl Splitter {
    fn feed<T: DeserializeOwned>(&mut self, chunk: &[u8], visit: &mut impl FnMut(T)) -> serde_json::Result<()> {
        for &byte in chunk {
            let was_in_item = self.is_in_item();
            self.advance(byte);
            if was_in_item || self.is_in_item() {
                self.item.push(byte);
            }
            if was_in_item && !self.is_in_item() {
                visit(serde_json::from_slice(&self.item)?);
                self.item.clear();
            }
        }
        Ok(())
    }

    fn is_in_item(&self) -> bool {
        self.is_in_array && self.depth > ITEM_DEPTH
    }

    fn advance(&mut self, byte: u8) {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'\\' => self.is_escaped = true,
            b'"' => self.is_in_string = !self.is_in_string,
            _ if self.is_in_string => {}
            b'{' | b'[' => {
                self.depth += 1;
                if self.depth == ITEM_DEPTH {
                    self.is_in_array = byte == b'[';
                }
            }
            b'}' | b']' => {
                self.depth = self.depth.saturating_sub(1);
                self.is_complete = self.depth == 0;
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn every_item_is_found_whatever_its_text_and_the_list_is_complete_only_at_its_end(
            texts in prop::collection::vec(r#"[\[\]{}"\\,aé]{0,8}"#, 0..5),
            chunk_size in 1..40usize,
        ) {
            let items: Vec<_> = texts.iter().map(|text| json!({text: [text, {"a": [[]]}]})).collect();
            let list = json!({"apiVersion": "v1", "items": items, "metadata": {"shard": {"of": texts}}}).to_string();
            let (mut splitter, mut found) = (Splitter::default(), Vec::<Value>::new());
            for chunk in list.as_bytes().chunks(chunk_size) {
                prop_assert!(!splitter.is_complete);
                splitter.feed(chunk, &mut |item| found.push(item)).unwrap();
            }
            prop_assert!(splitter.is_complete);
            prop_assert_eq!(found, items);
        }
    }
}
