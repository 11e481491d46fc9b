//go:build !ckpt_slim

package blob

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/runtime"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"
	cdk "gocloud.dev/blob"
	"gocloud.dev/blob/azureblob"

	"github.com/ckpt/ckpt/fs"
)

var errHierarchical = errors.New("an account with a hierarchical namespace (ADLS Gen2) has real folders, which the commit protocol for object stores cannot remove safely; use an account without one")

// openAzure opens the container of an azblob URL that has no path. It takes the same
// settings as azureblob's own opener, which would wait for a silent server for ever.
func openAzure(ctx context.Context, u url.URL, timeout time.Duration) (*cdk.Bucket, error) {
	opener := azureblob.URLOpener{
		ServiceURLOptions: *azureblob.NewDefaultServiceURLOptions(),
		MakeClient: func(service azureblob.ServiceURL, name azureblob.ContainerName) (*container.Client, error) {
			return newAzureClient(string(service), string(name), timeout)
		},
	}
	if cmp.Or(u.Query().Get("storage_account"), opener.ServiceURLOptions.AccountName) == "" {
		return nil, errors.New("no Azure storage account; add the parameter storage_account=NAME to the URL or set AZURE_STORAGE_ACCOUNT")
	}
	return opener.OpenBucketURL(ctx, &u)
}

func newAzureClient(service, name string, timeout time.Duration) (*container.Client, error) {
	options := &container.ClientOptions{ClientOptions: azcore.ClientOptions{Transport: newHTTPClient(timeout)}}
	containerURL := runtime.JoinPaths(service, name)
	account, key := os.Getenv("AZURE_STORAGE_ACCOUNT"), os.Getenv("AZURE_STORAGE_KEY")
	connection := cmp.Or(os.Getenv("AZURE_STORAGE_CONNECTION_STRING"), os.Getenv("AZURE_STORAGEBLOB_CONNECTIONSTRING"))
	switch {
	case account != "" && key != "":
		credential, err := container.NewSharedKeyCredential(account, key)
		if err != nil {
			return nil, fmt.Errorf("AZURE_STORAGE_KEY: %w", err)
		}
		return container.NewClientWithSharedKeyCredential(containerURL, credential, options)
	case os.Getenv("AZURE_STORAGE_SAS_TOKEN") != "": // it is part of service
		return container.NewClientWithNoCredential(containerURL, options)
	case connection != "":
		return container.NewClientFromConnectionString(connection, name, options)
	}
	credential, err := azidentity.NewDefaultAzureCredential(nil)
	if err != nil {
		return nil, fmt.Errorf("no Azure credentials: %w", err)
	}
	return container.NewClient(containerURL, credential, options)
}

// findAzure reports whether azureblob drives a bucket. A bucket reveals its prefix only
// in a request, so this prepares one and stops it from being sent.
func findAzure(ctx context.Context, bucket *cdk.Bucket) (*azureStore, bool) {
	var client *container.Client
	if !bucket.As(&client) {
		return nil, false
	}
	var request *container.ListBlobsHierarchyOptions
	_, _, _ = bucket.ListPage(ctx, cdk.FirstPageToken, 1, &cdk.ListOptions{BeforeList: func(as func(any) bool) error {
		as(&request)
		return errNotToBeSent
	}})
	if request == nil {
		return nil, false
	}
	return &azureStore{client: client, prefix: valueOf(request.Prefix), uploader: newUploader()}, true
}

// checkKind refuses ADLS Gen2. If the account may not be looked at, the first read of
// a blob tells instead.
func (s *azureStore) checkKind(ctx context.Context) error {
	account, err := s.client.GetAccountInfo(once(ctx), nil)
	if err := azureError(err); fs.IsTransient(err) {
		return err
	}
	if valueOf(account.IsHierarchicalNamespaceEnabled) {
		return errHierarchical
	}
	return nil
}

// once turns off the SDK's retries, since fs.Retry does them.
func once(ctx context.Context) context.Context {
	return policy.WithRetryOptions(ctx, policy.RetryOptions{MaxRetries: -1})
}

// azureError classifies and shortens an error of the SDK, which may be nil. The result
// never matches ErrNotExist.
func azureError(err error) error {
	if err == nil {
		return nil
	}
	if refusal, ok := errors.AsType[*azidentity.AuthenticationFailedError](err); ok && refusal.RawResponse != nil {
		return loginError(refusal.RawResponse.StatusCode, "get an Azure token: "+err.Error())
	}
	if reply, ok := errors.AsType[*azcore.ResponseError](err); ok {
		body, _ := runtime.Payload(reply.RawResponse) // read already
		return httpError(nil, reply.StatusCode, describeReply(reply.StatusCode, reply.ErrorCode, "", string(body)))
	}
	return httpError(err, 0, withoutURL(err))
}

func valueOf[T any](p *T) (value T) {
	if p != nil {
		value = *p
	}
	return value
}
