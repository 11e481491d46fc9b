package hdfs

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"

	krb "github.com/jcmturner/gokrb5/v8/client"
	"github.com/jcmturner/gokrb5/v8/config"
	"github.com/jcmturner/gokrb5/v8/credentials"
	"github.com/jcmturner/gokrb5/v8/keytab"
)

// kerberos holds the login that an FS's connections share.
type kerberos struct {
	config *config.Config
	file   string // a keytab or a ticket cache
	parse  func(contents []byte) (*krb.Client, error)

	mu       sync.Mutex
	contents []byte // of file, when client was made
	client   *krb.Client
}

func newKerberos(opts Options) (*kerberos, error) {
	profile, err := loadProfile(cmp.Or(os.Getenv("KRB5_CONFIG"), "/etc/krb5.conf"))
	if err != nil {
		return nil, fmt.Errorf("read the Kerberos configuration: %w", err)
	}
	conf, err := profile.config()
	if err != nil {
		return nil, fmt.Errorf("read the Kerberos configuration: %w", err)
	}
	k := &kerberos{config: conf}
	source := cmp.Or(opts.Keytab, os.Getenv("KRB5_CLIENT_KTNAME"))
	k.parse = func(contents []byte) (*krb.Client, error) { return k.fromKeytab(contents, opts.Principal) }
	if source == "" {
		source = cmp.Or(os.Getenv("KRB5CCNAME"), profile.ticketCache())
		k.parse = k.fromTicketCache
	}
	k.file = strings.TrimPrefix(source, "FILE:")
	if kind := cacheKind(source); kind != "FILE" {
		return nil, fmt.Errorf("cannot read Kerberos credentials of type %s; use a keytab, or set KRB5CCNAME=FILE:path and run kinit", kind)
	}
	return k, nil
}

// login returns the current login. It rereads the file, so that a job outlives
// its first ticket or key if something renews the file.
func (k *kerberos) login() (*krb.Client, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	contents, err := os.ReadFile(k.file)
	if err != nil {
		// Not wrapped: a missing ticket cache must not pass for a missing checkpoint.
		return nil, fmt.Errorf("no Kerberos credentials: %s", err.Error())
	}
	if k.client == nil || !bytes.Equal(contents, k.contents) {
		client, err := k.parse(contents)
		if err != nil {
			return nil, fmt.Errorf("log in to Kerberos with %s: %w", k.file, err)
		}
		k.client, k.contents = client, contents
	}
	return k.client, nil
}

func (k *kerberos) fromKeytab(contents []byte, principal string) (*krb.Client, error) {
	keys := keytab.New()
	// The parser's errors quote the file, keys included.
	parseErr := keys.Unmarshal(contents)
	if parseErr != nil || len(keys.Entries) == 0 {
		return nil, errors.New("the file is not a keytab, or has no keys")
	}
	first := keys.Entries[0].Principal
	name, realm, _ := strings.Cut(cmp.Or(principal, strings.Join(first.Components, "/")), "@")
	// Active Directory does not negotiate FAST.
	client := krb.NewWithKeytab(name, cmp.Or(realm, first.Realm), keys, k.config, krb.DisablePAFXFAST(true))
	return client, client.Login()
}

func (k *kerberos) fromTicketCache(contents []byte) (client *krb.Client, err error) {
	// The parser reads past the end of a file that is cut short.
	defer func() {
		if recover() != nil {
			client, err = nil, errors.New("the ticket cache is incomplete")
		}
	}()
	var cache credentials.CCache
	if err := cache.Unmarshal(contents); err != nil {
		return nil, err
	}
	return krb.NewFromCCache(&cache, k.config, krb.DisablePAFXFAST(true))
}

// logout stops the renewal of tickets. No connection may be in use.
func (k *kerberos) logout() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.client != nil {
		k.client.Destroy()
		k.client = nil
	}
}
