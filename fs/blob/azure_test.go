//go:build !ckpt_slim

package blob_test

import (
	"fmt"
	iofs "io/fs"
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/sas"
	"github.com/stretchr/testify/require"
	cdk "gocloud.dev/blob"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/blob"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
)

// azureSDK returns the bare client, with the SDK's defaults.
func (r root) azureSDK(t testing.TB) (client *container.Client) {
	bucket, err := cdk.OpenBucket(t.Context(), r.String())
	require.NoError(t, err)
	defer bucket.Close()
	require.True(t, bucket.As(&client))
	return client
}

func TestAzureHierarchicalNamespaceIsRefused(t *testing.T) {
	proxied, proxy := servers["azure"].newRoot(t).viaHTTP(t)
	isAboutAccount := func(r *http.Request) bool { return r.URL.Query().Get("restype") == "account" }
	proxy.SetWhen(isAboutAccount, func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		w.Header().Set("X-Ms-Is-Hns-Enabled", "true")
	})
	_, err := blob.Open(t.Context(), proxied.String(), blob.Options{})
	require.ErrorContains(t, err, "ADLS Gen2")

	// A role for one container may not look at the account.
	proxy.Set(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if isAboutAccount(r) {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		w.Header().Set("X-Ms-Resource-Type", "file")
		server.ServeHTTP(w, r)
	})
	_, err = checkpoint.Open(t.Context(), proxied.open(t), checkpoint.Options{})
	require.ErrorContains(t, err, "ADLS Gen2")
}

func TestAzureNamesAreBlobNames(t *testing.T) {
	r := servers["azure"].newRoot(t)
	for _, name := range []string{"w.bin%packed", "%long/a b+c", "q?x=1#f", "模型"} {
		require.NoError(t, fs.Touch(t.Context(), r.open(t), name))
		_, err := r.azureSDK(t).NewBlobClient(*r.key(name)).GetProperties(t.Context(), nil)
		require.NoError(t, err, "other tools must see %q", name)
	}
}

func TestAzureRootWrittenThroughGocloud(t *testing.T) {
	r := servers["azure"].newRoot(t)
	bucket, err := cdk.OpenBucket(t.Context(), r.with("prefix", *r.key("")).String())
	require.NoError(t, err)
	portable := blob.NewPortable(bucket)
	defer portable.Close()
	files, fsys := saveAwkwardNames(t, portable), r.open(t)
	require.NoError(t, fs.Touch(t.Context(), portable, "%long/f"))
	_, names, err := fs.ListNames(t.Context(), fsys, "%long")
	require.NoError(t, err)
	require.Equal(t, []string{"f"}, names)
	requireRestores(t, fsys, files)

	require.NoError(t, fsys.Remove(t.Context(), "."))
	left, err := portable.List(t.Context(), ".")
	require.NoError(t, err)
	require.Empty(t, left)
}

func TestAzureCredentials(t *testing.T) {
	r := servers["azure"].newRoot(t)
	require.NoError(t, fs.WriteFile(t.Context(), r.open(t), "f", []byte("x")))
	account, key := os.Getenv("AZURE_STORAGE_ACCOUNT"), os.Getenv("AZURE_STORAGE_KEY")
	credential, err := container.NewSharedKeyCredential(account, key)
	require.NoError(t, err)
	token, err := sas.BlobSignatureValues{ContainerName: r.Host, Permissions: "rl", ExpiryTime: time.Now().Add(24 * time.Hour)}.SignWithSharedKey(credential)
	require.NoError(t, err)

	t.Run("WrongKey", func(t *testing.T) {
		t.Setenv("AZURE_STORAGE_KEY", "aHVudGVyMg==")
		for call, err := range errorsOf(t.Context(), r.open(t), "f") {
			require.ErrorIs(t, err, iofs.ErrPermission, call)
		}
	})
	t.Run("ReadOnlyToken", func(t *testing.T) {
		t.Setenv("AZURE_STORAGE_SAS_TOKEN", token.Encode())
		t.Setenv("AZURE_STORAGE_KEY", "")
		proxied, proxy := r.viaHTTP(t)
		fsys := proxied.open(t)
		requireHolds(t, fsys, "f", []byte("x"))
		require.ErrorIs(t, fsys.Remove(t.Context(), "f"), iofs.ErrPermission)
		proxy.Set(faultproxy.HangUp)
		for call, err := range errorsOf(t.Context(), fsys, "f") {
			require.NotContains(t, err.Error(), "sig=", call)
		}
	})
	t.Run("ConnectionString", func(t *testing.T) {
		t.Setenv("AZURE_STORAGE_CONNECTION_STRING", fmt.Sprintf("AccountName=%s;AccountKey=%s;BlobEndpoint=http://%s/%[1]s", account, key, r.address()))
		t.Setenv("AZURE_STORAGE_ACCOUNT", "")
		requireHolds(t, r.open(t), "f", []byte("x"))
	})
}

func TestAzureWebPageIsNotAListing(t *testing.T) {
	proxied, proxy := servers["azure"].newRoot(t).viaHTTP(t)
	fsys := proxied.open(t)
	for _, body := range []string{"", "<html><body>Welcome</body></html>"} {
		proxy.Set(faultproxy.Reply(http.StatusOK, body))
		_, err := fsys.List(t.Context(), ".")
		require.ErrorContains(t, err, "not an Azure listing", body)
	}
}
