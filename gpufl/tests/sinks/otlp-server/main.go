// An OTLP profiles server made of the OpenTelemetry Collector's own packages. It prints its
// address, then a line of JSON for each sample, as those packages read it.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net"
	"os"
	"slices"

	"go.opentelemetry.io/collector/pdata/pprofile"
	"go.opentelemetry.io/collector/pdata/pprofile/pprofileotlp"
	"google.golang.org/grpc"
	_ "google.golang.org/grpc/encoding/gzip"
)

type server struct {
	pprofileotlp.UnimplementedGRPCServer
}

func frames(dictionary pprofile.ProfilesDictionary, sample pprofile.Sample) []string {
	var names []string
	text := dictionary.StringTable()
	for _, index := range dictionary.StackTable().At(int(sample.StackIndex())).LocationIndices().All() {
		line := dictionary.LocationTable().At(int(index)).Lines().At(0)
		function := dictionary.FunctionTable().At(int(line.FunctionIndex()))
		name, file := text.At(int(function.NameStrindex())), text.At(int(function.FilenameStrindex()))
		names = append(names, fmt.Sprintf("%s %s:%d", name, file, line.Line()))
	}
	slices.Reverse(names)
	return names
}

func (*server) Export(_ context.Context, request pprofileotlp.ExportRequest) (pprofileotlp.ExportResponse, error) {
	dictionary := request.Profiles().Dictionary()
	out := json.NewEncoder(os.Stdout)
	for _, resource := range request.Profiles().ResourceProfiles().All() {
		for _, scope := range resource.ScopeProfiles().All() {
			for _, profile := range scope.Profiles().All() {
				for _, sample := range profile.Samples().All() {
					err := out.Encode(map[string]any{
						"type":   dictionary.StringTable().At(int(profile.SampleType().TypeStrindex())),
						"unit":   dictionary.StringTable().At(int(profile.SampleType().UnitStrindex())),
						"labels": resource.Resource().Attributes().AsRaw(),
						"frames": frames(dictionary, sample),
						"value":  sample.Values().At(0),
					})
					if err != nil {
						return pprofileotlp.NewExportResponse(), err
					}
				}
			}
		}
	}
	return pprofileotlp.NewExportResponse(), nil
}

func main() {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	service := grpc.NewServer()
	pprofileotlp.RegisterGRPCServer(service, &server{})
	fmt.Println("Listening on", listener.Addr())
	log.Fatal(service.Serve(listener))
}
